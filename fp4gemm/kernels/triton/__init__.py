"""The Triton kernels: native on gfx950, and in a portable form, without AMD's instructions, on any GPU."""
