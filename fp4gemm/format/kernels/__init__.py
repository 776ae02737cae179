"""Triton that reads a weight in any layout, on any GPU. Import it late, as it brings in Triton."""
