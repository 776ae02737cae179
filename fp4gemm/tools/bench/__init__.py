"""Times fp4gemm beside its peers and the floor."""
