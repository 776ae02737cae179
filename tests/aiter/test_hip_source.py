"""What hip/quantize.hip compiles to. tests/contract checks its bytes."""

import pytest
import torch

import fp4gemm
from fp4gemm import Rounding
from fp4gemm.backends.gfx950.kernels.hip_quantizer import (
    HIP_QUANTIZER_NAME,
    build_hip_quantizer,
    hip_quantizer_source,
)
from fp4gemm.backends.registry import named_target
from fp4gemm.sim.toolchain import find_tool, run_tool
from tests.contract.cases import normal

VARIANTS = pytest.mark.parametrize(
    ("k", "dtype", "rounding"),
    [(1536, torch.bfloat16, Rounding()), (2880, torch.float16, Rounding(scale="rceil", ties="away"))],
    ids=["bf16", "fp16"],
)


@pytest.mark.sim
@VARIANTS
def test_gfx950_makes_one_pass_in_registers(k, dtype, rounding):
    x = normal(32, k, dtype=dtype)
    with fp4gemm.sim.gfx950() as run:
        data, _ = build_hip_quantizer(k, dtype, rounding, named_target("gfx950"))(x)
    (launch,) = run.launches
    assert launch.load_widths() == {16: x.nbytes}
    assert launch.bytes_written(data) == data.nbytes
    assert launch.instructions["v_cvt_scalef32_pk_fp4_f32"] == 4 * x.numel() // (64 * 8)
    assert (launch.resources.lds_bytes, launch.resources.spills) == (0, 0)
    assert (launch.instructions.lds, launch.instructions["s_barrier"]) == (0, 0)


@VARIANTS
def test_nvrtc_builds_it_for_sm_90(k, dtype, rounding):
    from cuda.bindings import nvrtc

    source = hip_quantizer_source(k, dtype, rounding, 32).encode()
    _, program = nvrtc.nvrtcCreateProgram(source, b"quantize.cu", 0, [], [])
    nvrtc.nvrtcAddNameExpression(program, HIP_QUANTIZER_NAME.encode())  # as torch asks for the kernel
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90"])
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, b"\0")
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    assert b"ld.global.nc.v4" in ptx
    assert b"shfl.sync.bfly" in ptx
    assert not any(word in ptx for word in (b".shared", b"bar.sync", b".local", b".ftz"))


@pytest.mark.sim
def test_amd_gpus_without_the_conversion_build_it_too(tmp_path):
    (tmp_path / "quantize.hip").write_text(hip_quantizer_source(96, torch.bfloat16, Rounding()))
    flags = "-x hip --offload-arch=gfx942 --cuda-device-only -nogpulib -nogpuinc -O3 -Wall -Werror -S -o -"
    assembly = run_tool(find_tool("clang"), *flags.split(), tmp_path / "quantize.hip")
    assert "quad_perm" in assembly
    assert "fp4_f32" not in assembly
