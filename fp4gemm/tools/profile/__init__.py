"""`fp4gemm profile`: where the timing model says that a call's time goes. See docs/leaderboards.md."""
