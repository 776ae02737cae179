"""The sm_90 kernels, in CUDA C++, and their launchers."""
