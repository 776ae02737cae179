"""The `gfx950()` block: what it installs, what it reports, and what it leaves behind."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fp4gemm import sim
from fp4gemm.sim import toolchain
from tests.sim.test_triton_kernels import matmul

pytestmark = pytest.mark.sim

HIP_SOURCE = """
extern "C" __global__ void place(float* out, int start, double step) {
  int x = __builtin_amdgcn_workitem_id_x(), y = __builtin_amdgcn_workitem_id_y();
  int group = __builtin_amdgcn_workgroup_id_z() * 2 + __builtin_amdgcn_workgroup_id_y();
  int at = (group * __builtin_amdgcn_workgroup_size_y() + y) * 10 + x;
  out[at] = start + at * (float)step;
}
"""


@triton.jit
def affine(pointers, factor, offset, unused, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(pointers[1] + at, tl.load(pointers[0] + at) * factor + (offset >> 32))


def launch_affine(x, out):
    return affine[lambda known: (x.numel() // known["SIZE"],)]((x, out), 0.5, -3 << 32, None, SIZE=1024)


def test_triton_and_torch_are_left_as_found_even_after_an_error(monkeypatch):
    real_driver, compile_kernel = object(), torch.cuda._compile_kernel
    for before in (None, real_driver):
        monkeypatch.setattr(driver, "_active", before)
        with pytest.raises(ZeroDivisionError), sim.gfx950():
            assert driver.active.get_current_target() == GPUTarget("hip", "gfx950", 64)
            assert driver.active.get_active_torch_device() == torch.device("cpu")
            raise ZeroDivisionError
        assert driver._active is before
        assert torch.cuda._compile_kernel is compile_kernel


def test_kernels_stay_compiled_but_apart_from_any_gpus():
    x, out = torch.randn(2, 2048)
    with sim.gfx950() as outer:
        first = launch_affine(x, out)
        with sim.gfx950() as inner:
            assert launch_affine(x, out) is first
        launch_affine(x, out)
    assert (len(outer.launches), len(inner.launches)) == (2, 1)
    assert all(device < 0 for device in affine.device_caches)
    assert torch.equal(out, x * 0.5 - 3)


@pytest.mark.gpu
def test_one_kernel_runs_on_the_gpu_before_and_after_compiling_for_gfx950():
    kernel, x = triton.jit(affine.fn), torch.randn(1024, device="cuda")
    for _ in range(2):
        out = torch.zeros_like(x)
        kernel[(1,)]((x, out), 0.5, 1 << 32, None, SIZE=1024)
        assert torch.equal(out, x * 0.5 + 1)
        with sim.gfx950():
            compiled = kernel.warmup((x.cpu(), out.cpu()), 0.5, 1 << 32, None, SIZE=1024, grid=(1,))
        assert compiled.metadata.target.arch == "gfx950"


def test_launches_report_instructions_and_traffic():
    x, out = torch.randn(2, 100 * 1024)  # more waves than one batch holds, and two tensors in one storage
    with sim.gfx950() as run:
        launch_affine(x, out)
        launch_affine(x[:0], out)
    (launch,) = run.launches
    assert torch.equal(out, x * 0.5 - 3)
    assert (launch.name, launch.grid) == ("affine", (100, 1, 1))
    assert run.instructions["s_endpgm"] == run.instructions.loads == run.instructions.stores == 400
    assert run.instructions.valu == 400 * launch.resources.instructions.valu > 0
    assert launch.load_widths(x) == {16: x.nbytes}
    assert (run.bytes_read(out), run.bytes_written(x), run.bytes_written(out)) == (0, 0, out.nbytes)
    assert run.bytes_read(x.clone()) == 0
    assert launch.resources.k_loop is None


def test_inspection_touches_no_tensor_and_finds_the_k_loop():
    a, b = torch.randint(-8, 8, (2, 64 * 1024)).bfloat16()
    out = torch.zeros(64, 64)

    def multiply(k, **options):
        with sim.gfx950(**options) as run:
            compiled = matmul[(1,)](a, b, out, k, 64, 64, matrix_instr_nonkdim=16)
        return run, compiled

    run, compiled = multiply(2**30, execute=False)
    resources = run.launches[0].resources
    assert not out.any() and not run.instructions
    assert f".vgpr_count: {resources.vgprs} " in " ".join(compiled.asm["amdgcn"].split())
    assert (resources.lds_bytes, resources.spills, resources.workgroups) == (compiled.metadata.shared, 0, 1)
    one_more_pass = multiply(256)[0].instructions - multiply(192)[0].instructions
    assert one_more_pass == {mnemonic: 4 * count for mnemonic, count in resources.k_loop.items()}


def test_hip_kernels_are_called_as_torchs_are():
    out = torch.zeros(3 * 2 * 7 * 10)
    with sim.gfx950():
        kernel = torch.cuda._compile_kernel(HIP_SOURCE, "place")
    with sim.gfx950() as run:
        kernel(grid=(1, 2, 3), block=(10, 7, 1), args=[out, -5, 0.25])
        with pytest.raises(TypeError, match="argument 2 of kernel place is 8 bytes wide"):
            kernel(args=[out, 1, 2])
        with pytest.raises(TypeError, match="takes 3 arguments"):
            kernel(args=[out])
        with pytest.raises(sim.SimulationError, match="must be positive"):
            kernel(grid=(0, 1, 1), args=[out, 1, 2.0])
        with pytest.raises(sim.SimulationError, match="bytes of LDS"):
            kernel(args=[out, 1, 2.0], shared_mem=sim.LDS_LIMIT + 1)
        with pytest.raises(ValueError, match=r"no kernel absent"):
            torch.cuda._compile_kernel(HIP_SOURCE, "absent")
        with pytest.raises(RuntimeError, match="unknown type name 'nonsense'"):
            torch.cuda._compile_kernel("nonsense x;", "place")
    assert torch.equal(out, torch.arange(420) / 4 - 5)
    assert [launch.name for launch in run.launches] == ["place"]
    with pytest.raises(sim.SimulationError, match="launch it in gfx950"):
        kernel(args=[out, 1, 2.0])


@pytest.mark.parametrize(
    ("name", "version"), [("llvm-objdump", 22), ("llvm-objdump-23", 23), ("llvm-objdump", 19)]
)
def test_tools_are_found_by_either_name_if_new_enough(tmp_path, monkeypatch, name, version):
    tool = tmp_path / name
    tool.write_text(f"#!/bin/sh\necho LLVM version {version}.1.0\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if version >= 22:
        assert toolchain.find_tool("llvm-objdump") == str(tool)
    else:
        with pytest.raises(sim.MissingTool, match=r"is older.*apt-get install clang-22 lld-22 llvm-22"):
            toolchain.find_tool("llvm-objdump")


def test_importing_the_simulator_does_not_import_triton():
    subprocess.run(
        [sys.executable, "-c", "import sys, fp4gemm.sim; sys.exit('triton' in sys.modules)"], check=True
    )
