"""Triton code and options that two back ends share."""
