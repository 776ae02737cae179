"""Every way to compute an op: a folder for each architecture, listed in registry.py."""
