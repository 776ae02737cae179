"""Thin layers that fit fp4gemm into other libraries. Each is imported only when it is asked for."""
