"""`python -m fp4gemm.sim.fetch FOLDER`: get aiter's ASM GEMM code objects for the simulator."""

import argparse

from fp4gemm.sim.aiter_kernels import fetch_aiter_kernels

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m fp4gemm.sim.fetch", description=fetch_aiter_kernels.__doc__
    )
    parser.add_argument("folder")
    print(fetch_aiter_kernels(parser.parse_args().folder))
