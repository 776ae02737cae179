"""`fp4gemm.estimate`: a call on the gfx950 simulator's timing model. See docs/estimates.md."""
