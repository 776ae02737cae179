"""AMD's own code, built with no GPU: Composable Kernel's MoE stages, and hiprtc. See `make test-rocm`."""
