"""Triton kernels that decode weights to bf16, each with its launcher. sm_80 and gfx942 run them."""
