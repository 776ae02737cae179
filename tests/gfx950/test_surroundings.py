"""The routes beside Triton's hooks, without ROCm's folder, and where opening the HIP library is slow."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

import fp4gemm
from fp4gemm import LinearProblem, SwiGLU
from fp4gemm.backends.gfx950.kernels.hip_runtime import launcher_of, why_hip_does_not_compile
from fp4gemm.backends.registry import named_target
from fp4gemm.ops.planning import decide_here
from tests.contract.cases import check_linear, check_moe, normal, random_layer, random_weight
from tests.contract.routes import Runner


@pytest.mark.sim
@pytest.mark.newest_triton
@pytest.mark.parametrize("hook", ["jit_post_compile_hook", "jit_cache_hook"])
def test_tritons_hooks_can_record_every_kernel(hook, monkeypatch):
    seen = set()
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda fn, **_: seen.add(fn.name))
    # A device that Triton has not met, so that kernels from other tests are looked up again.
    with fp4gemm.sim.gfx950() as run, mock.patch("fp4gemm.sim.standins.triton_driver._DEVICE", hook):
        for route in "direct", "split_k", "two_pass":
            check_linear(Runner("sim", route), normal(7, 512), random_weight(64, 512))
        check_moe(Runner("sim", "two_stage"), random_layer(), activation=SwiGLU())
    assert seen == {launch.name for launch in run.launches}


@pytest.mark.sim
@pytest.mark.parametrize(
    "error",
    [
        OSError("CUDA_HOME environment variable is not set"),
        OSError("libhiprtc.so"),
        ImportError("setuptools"),
    ],
    ids=str,
)
def test_without_a_hip_compiler_the_triton_quantiser_is_taken(error, tmp_path, monkeypatch):
    """The rule takes hip_asm only for large shapes, so the small one that is executed gets it by a row."""
    problem, x, w = LinearProblem(128, 64, 1280, layout="aiter"), normal(128, 1280), random_weight(64, 1280)
    large, target = LinearProblem(1024, 4096, 4096, layout="aiter"), named_target("gfx950")
    table = tmp_path / "routes.yaml"
    table.write_text("version: 2\ngfx950:\n  linear:\n    - {m: 128, n: 64, k: 1280, route: hip_asm}\n")
    monkeypatch.setenv("FP4GEMM_ROUTES", str(table))
    with fp4gemm.sim.gfx950() as run:
        assert {decide_here(each, target).route.name for each in (problem, large)} == {"hip_asm"}
        with mock.patch.object(torch.cuda, "_compile_kernel", side_effect=error):
            fp4gemm.reload_routes()
            y = fp4gemm.linear(x, w.prepare())
            assert decide_here(large, target).route.name == "two_pass"
            assert str(error) in why_hip_does_not_compile()
            with pytest.raises(ValueError, match="cannot compile a HIP kernel"):
                fp4gemm.linear(x, w.prepare(), route="hip_asm")
    assert [launch.name for launch in run.launches] == ["fp4gemm_gemm"]
    assert torch.equal(y, fp4gemm.linear(x, w))


def test_the_hip_library_is_opened_once_for_all_launches():
    x, launches = torch.empty(4), []

    def launch_kernel(function, *arguments):
        *sizes, queue, pointers, extra = arguments
        address, rows = ctypes.c_uint64.from_address(pointers[0]), ctypes.c_uint32.from_address(pointers[1])
        launches.append((function, sizes, queue.value, address.value, rows.value, extra))
        return 0

    library = SimpleNamespace(cuLaunchKernel=launch_kernel)
    with (
        mock.patch("torch.cuda._utils._get_gpu_runtime_library", return_value=library) as opened,
        mock.patch("torch._C._cuda_getCurrentRawStream", side_effect=[2**40, 7], create=True),
    ):
        launch = launcher_of(SimpleNamespace(func="kernel"), torch.device("cuda", 1))
        for rows in 5, 6:
            launch((3, 2, 1), (256, 1, 1), [x, rows])
    assert opened.call_count == 1
    sizes = [3, 2, 1, 256, 1, 1, 0]
    assert launches == [
        ("kernel", sizes, 2**40, x.data_ptr(), 5, None),
        ("kernel", sizes, 7, x.data_ptr(), 6, None),
    ]
