"""Reading and writing MXFP4 checkpoints."""
