"""The Triton kernels and the HIP quantiser, each with its launcher."""
