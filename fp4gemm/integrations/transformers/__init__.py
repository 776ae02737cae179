"""The doors through `from_pretrained`: quantising a model as it loads, and opening an MXFP4 checkpoint."""
