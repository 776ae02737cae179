"""`fp4gemm convert`: from a checkpoint's files to MXFP4 ones, a block at a time."""
