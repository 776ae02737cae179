"""`python -m scripts.rocm.ck_build`: compiles Composable Kernel's MoE stages for gfx950."""

import argparse
import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fp4gemm.backends.gfx950.aiter.ck_moe import AITER_STAGE_KERNELS
from fp4gemm.sim.toolchain import find_tool, run_tool
from scripts.rocm.packages import CK, DEBIAN, FOLDER, unpack_ck, unpack_debian

_SOURCE = Path(__file__).with_name("ck_stage.hip")
_TILE = re.compile(r"(\d+)x(\d+)x(\d+)x128_1x\d")
# What aiter f3be04a1 passes for this module, as far as upstream LLVM has it.
_LLVM_OPTIONS = (
    "amdgpu-kernarg-preload-count=16",
    "lsr-drop-solution=1",
    "enable-post-misched=0",
    "amdgpu-early-inline-all=true",
    "amdgpu-function-calls=false",
    "greedy-reverse-local-assignment=1",
    "amdgpu-use-amdgpu-trackers=1",
    "slp-threshold=-32",
    "misched-prera-direction=bottomup",
)
_DEVICE_OPTIONS = (
    *("--cuda-device-only", "--no-gpu-bundle-output", "-O3", "-fgpu-flush-denormals-to-zero"),
    *(word for option in _LLVM_OPTIONS for word in ("-mllvm", f"-{option}")),
)
_HOST_OPTIONS = "--cuda-host-only", "-no-hip-rt", "-O0", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-lstdc++"


class Stage(NamedTuple):
    name: str  # "stage1" or "stage2"
    tile: str

    def __str__(self) -> str:
        return f"{self.name}-{self.tile}"

    @property
    def code_object(self) -> Path:
        recipe = hashlib.sha256(_SOURCE.read_bytes() + repr(_DEVICE_OPTIONS).encode()).hexdigest()[:12]
        return FOLDER / f"ck-{recipe}" / f"{self}.co"

    @property
    def library(self) -> Path:
        return self.code_object.with_suffix(".so")


STAGES = [
    Stage(name, tile)
    for name, tiles in AITER_STAGE_KERNELS.items()
    for tile in tiles
    if _TILE.fullmatch(tile)
]


def build(stage: Stage) -> Stage:
    if stage.library.exists():
        return stage
    ((threads, block_m, block_n),) = _TILE.findall(stage.tile)
    settings = {
        "STAGE": stage.name[-1],
        "THREADS": threads,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "PIPELINE": "v1" if (stage.name, block_n) == ("stage2", "32") else "v3",
        "CK_TIME_KERNEL": 0,
        "__AMDGCN_WAVEFRONT_SIZE": 64,  # HIP 6's headers expect it of the compiler
    }
    clang: list[str | Path] = [
        *(
            find_tool("clang"),
            "-x",
            "hip",
            "-std=c++20",
            "--offload-arch=gfx950",
            "-fno-offload-uniform-block",
        ),
        f"--rocm-path={DEBIAN / 'usr'}",
        f"--rocm-device-lib-path={next(DEBIAN.glob('usr/lib/**/amdgcn/bitcode'))}",
        *(f"-I{CK / 'ck_helper'}", f"-I{CK / 'composable_kernel' / 'include'}", "-w", _SOURCE),
        *(f"-D{name}={value}" for name, value in settings.items()),
    ]
    stage.code_object.parent.mkdir(exist_ok=True)
    run_tool(*clang, *_DEVICE_OPTIONS, "-o", stage.code_object)
    # Given no code object, the host pass does not register the kernels' names.
    embedded = "-Xclang", "-fcuda-include-gpubinary", "-Xclang", stage.code_object
    run_tool(*clang, *_HOST_OPTIONS, *embedded, "-o", stage.library)
    return stage


def main() -> None:
    by_name = {str(stage): stage for stage in STAGES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all: {', '.join(by_name)}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(by_name):
        parser.error(f"no stage is named {min(unknown)}; there are {', '.join(by_name)}")
    unpack_debian()
    unpack_ck()
    with ThreadPoolExecutor(arguments.jobs) as threads:
        for stage in threads.map(build, [by_name[name] for name in arguments.stages or by_name]):
            print(f"built {stage}", flush=True)


if __name__ == "__main__":
    main()
