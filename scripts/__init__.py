"""Fits of the constants that the package ships. Run each from the root, as `python -m scripts.NAME`."""
