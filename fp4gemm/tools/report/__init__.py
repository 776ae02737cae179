"""`fp4gemm report`: the most that can be learnt on a borrowed GPU in little time."""
