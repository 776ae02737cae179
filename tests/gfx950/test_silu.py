"""SiLU has the bits of aiter's, which the MoE leaderboard compares with: one ulp can flip an FP4 code."""

import pytest
import torch
import triton
import triton.language as tl

import fp4gemm
from fp4gemm import Choice, MoeProblem
from fp4gemm.backends.common.moe_activation import ActivationSpec, activate
from tests.gfx950.calls import launch_on_blanks, only_compiling

pytestmark = [pytest.mark.sim, pytest.mark.newest_triton]
AS_CLANG_COMPILES_IT = """
extern "C" __global__ void silu(const float* gate, const float* up, float* out) {
  const unsigned i = __builtin_amdgcn_workgroup_id_x() * 256 + __builtin_amdgcn_workitem_id_x();
  out[i] = gate[i] * (1.0f / (1.0f + __builtin_expf(-gate[i]))) * up[i];
}
"""


@triton.jit
def apply_swiglu(gate, up, out, activation: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, activate(tl.load(gate + at), tl.load(up + at), activation)[0])


def test_silu_has_the_bits_that_clang_gives():
    problem = MoeProblem(16, 256, 512, 8, 2, layout="aiter")
    with only_compiling("gfx950") as kernels:
        launch_on_blanks(problem, fp4gemm.resolve(problem, "gfx950", route=Choice("two_stage")))
    (fusion,) = (each.metadata.enable_fp_fusion for each in kernels if each.name.endswith("gate_up"))

    gate = torch.randn(1 << 18) * 2.0 ** torch.randint(-6, 7, (1 << 18,))
    up, ours, clangs = torch.randn(3, len(gate))
    gate[0], up[0] = 0.431396484375, 4.764892578125
    with fp4gemm.sim.gfx950():
        apply_swiglu[(len(gate) // 256,)](gate, up, ours, ActivationSpec("SwiGLU"), enable_fp_fusion=fusion)
        kernel = torch.cuda._compile_kernel(AS_CLANG_COMPILES_IT, "silu")
        kernel((len(gate) // 256, 1, 1), (256, 1, 1), [gate, up, clangs])
    assert torch.equal(ours, clangs)
    assert ours[0].bfloat16() == 1.25
