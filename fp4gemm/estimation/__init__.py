"""`fp4gemm.estimate`, and the fit of the clock's constants to published timings. See docs/estimates.md."""
