"""The MXFP4 format: rounding rules, memory layouts and the weight type."""
