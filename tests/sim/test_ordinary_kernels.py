"""What other people's kernels use: ordinary HIP, hardware registers, timers and Triton's autotuner."""

import pytest
import torch
import triton
import triton.language as tl

from fp4gemm import sim
from tests.sim import ordinary_hip
from tests.sim.hip_harness import Kernels

pytestmark = pytest.mark.sim

KERNELS = Kernels(
    "u64* out, u32 n",
    {
        "die": 'u32 die; asm("s_getreg_b32 %0, hwreg(HW_REG_XCC_ID, 0, 4)" : "=s"(die)); out[GROUP] = die;',
        "place": "out[GROUP] = __builtin_amdgcn_s_getreg(31 << 11 | 4);",
        "mode": """
            constexpr int overflow = 1 | 23 << 6, rounding = 1 | 1 << 11;
            out[0] = __builtin_amdgcn_s_getreg(overflow);
            __builtin_amdgcn_s_setreg(overflow, 1);
            __builtin_amdgcn_s_setreg(rounding, n);
            out[1] = __builtin_amdgcn_s_getreg(overflow);""",
        "timers": "out[0] = clock64(), out[1] = clock64(), out[2] = wall_clock64(), out[3] = wall_clock64();",
    },
)


@pytest.mark.parametrize("case", ordinary_hip.CASES)
def test_ordinary_hip(case):
    with sim.gfx950():
        case(torch.cuda._compile_kernel)


def test_a_missing_syncthreads_is_a_race():
    def without_barriers(source, name):
        return torch.cuda._compile_kernel(source.replace("__syncthreads();", 'asm("" ::: "memory");'), name)

    with sim.gfx950() as run, pytest.raises(sim.MissingBarrier) as raised:
        ordinary_hip.transposes_through_shared_memory(without_barriers)
    assert run.faults == [raised.value]


def test_workgroups_are_dealt_to_the_dies_in_turn():
    out = torch.zeros(300, dtype=torch.int64)
    KERNELS.launch("die", out, 0, groups=300)
    assert torch.equal(out, torch.arange(300) % 8)
    with pytest.raises(sim.UnsupportedInstruction, match="MODE and XCC_ID"):
        KERNELS.launch("place", out, 0)


def test_a_mode_is_kept_unless_it_would_round_another_way():
    out = torch.full((2,), -1)
    KERNELS.launch("mode", out, 0)
    assert out.tolist() == [0, 1]
    with pytest.raises(sim.UnsupportedInstruction, match="nearest even"):
        KERNELS.launch("mode", out, 3)


@pytest.mark.parametrize("clock", [False, True])
def test_timers_run_forwards(clock):
    out = torch.zeros(4, dtype=torch.int64)
    with sim.gfx950(clock=clock):
        torch.cuda._compile_kernel(KERNELS.source, KERNELS.symbols["timers"])(args=[out, 0])
    assert out[0] < out[1] and out[2] < out[3]


@pytest.mark.parametrize("clock", [False, True])
def test_the_autotuner_ranks_by_estimate(clock):
    @triton.autotune([triton.Config({"STEP": step}) for step in (256, 4096, 512)], key=[])
    @triton.jit
    def double(x, out, size, STEP: tl.constexpr):
        for first in range(0, size, STEP):
            at = first + tl.arange(0, STEP)
            tl.store(out + at, tl.load(out + at) + 2 * tl.load(x + at))

    x, out = torch.randn(16384), torch.zeros(16384)
    with sim.gfx950(clock=clock) as run:
        double[(1,)](x, out, len(x))
    assert double.best_config.kwargs == {"STEP": 4096} and run.autotuned and len(run.launches) == 1
    assert torch.equal(out, 2 * x)
