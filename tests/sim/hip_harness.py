"""Small HIP kernels for tests, compiled together because each run of clang is slow."""

import torch

from fp4gemm import sim

PRELUDE = """
typedef unsigned u32; typedef int i32; typedef unsigned long long u64; typedef long long i64;
typedef unsigned short u16; typedef short i16; typedef unsigned char u8; typedef signed char i8;
#define THREAD __builtin_amdgcn_workitem_id_x()
#define GROUP __builtin_amdgcn_workgroup_id_x()
#define BARRIER() __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); \\
                  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")
"""


class Kernels:
    """Named kernel bodies that share one parameter list."""

    def __init__(self, parameters, bodies, prelude=""):
        self.symbols = {name: f"kernel{number}" for number, name in enumerate(bodies)}
        definitions = (
            f'extern "C" __global__ void {self.symbols[name]}({parameters}) {{\n{body}\n}}\n'
            for name, body in bodies.items()
        )
        self.source = PRELUDE + prelude + "".join(definitions)

    def launch(self, name, *args, groups=1, threads=64):
        with sim.gfx950() as run:
            kernel = torch.cuda._compile_kernel(
                self.source, self.symbols[name], nvcc_options=["-ffp-contract=off"]
            )
            kernel(grid=(groups, 1, 1), block=(threads, 1, 1), args=list(args))
        return run
