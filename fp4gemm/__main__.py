"""`python -m fp4gemm`."""

from fp4gemm.cli import main

if __name__ == "__main__":
    main()
