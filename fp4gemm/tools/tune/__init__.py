"""Finds the fastest right config for each shape, and writes it into a route table."""
