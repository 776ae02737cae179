"""What the rule picks for GPUs that we do not have, compiled for them."""

import re
from unittest import mock

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem, MXFP4Tensor
from fp4gemm.backends.portable.kernels import moe_backward
from fp4gemm.backends.portable.kernels.moe import project
from fp4gemm.backends.portable.kernels.specs import gemm_spec
from fp4gemm.backends.portable.routes import PORTABLE
from fp4gemm.backends.portable.tiles import moe_tiles
from fp4gemm.backends.registry import named_target
from fp4gemm.problem import LinearOperands
from tests.gfx950.calls import only_compiling

# From the vendors' documents: what one block may use.
SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_100": 227, "sm_120": 99, "gfx942": 64}
LAYERS = ((4096, 4096), (28672, 4096), (4096, 14336))


def blank_weight(*shape):
    data = torch.empty(16, dtype=torch.uint8)
    return MXFP4Tensor(data, data, torch.Size(shape))


def gemms_of(arch, launch):
    """Compiles only the GEMMs, as no other kernel's shared memory depends on the rule."""
    with only_compiling(arch, lambda name: name.endswith("gemm")) as kernels:
        launch()
    return kernels


def compiled_linear(problem, choice, arch):
    x, w = torch.empty(1, problem.k, dtype=problem.dtype), blank_weight(problem.n, problem.k)
    launcher = PORTABLE.find("linear", choice.route).build(problem, named_target(arch), **choice.config)
    (kernel,) = gemms_of(arch, lambda: launcher(LinearOperands(x, w), x.new_empty(1, problem.n)))
    return kernel


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_rules_linear_tiles_fit(arch):
    largest = {}
    for n, k in LAYERS:
        for m in 8, 16, 32, 64, 128, 256, 512:
            problem = LinearProblem(m, n, k, "a16w4")
            choice = fp4gemm.resolve(problem, arch)
            # Of tiles that differ only in their tokens, the one with most needs most.
            kind = tuple(
                choice.config.get(option) for option in ("block_n", "block_k", "warps_k", "num_stages")
            )
            if choice.route != "blas" and (
                kind not in largest or choice.config["block_m"] > largest[kind][1].config["block_m"]
            ):
                largest[kind] = problem, choice
    assert len(largest) >= 4
    for problem, choice in largest.values():
        assert compiled_linear(problem, choice, arch).metadata.shared <= SHARED_KB[arch] * 1024, choice


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_rules_largest_moe_tiles_fit_forwards_and_backwards(arch):
    problem, target = MoeProblem(2048, 256, 256, 8, 2, "a16w4"), named_target(arch)
    x, bank = torch.empty(1, 256, dtype=torch.bfloat16), blank_weight(8, 256, 256)
    slots = mock.Mock(first_rows=torch.empty(9, dtype=torch.int32))

    def launch():
        for tile in moe_tiles(fp4gemm.resolve(problem, arch).config):
            project(problem, x, None, slots, bank, None, gemm_spec(problem, 256, target, tile), tile)
        moe_backward._project_back(problem, target, x, None, slots, bank)

    sizes = [kernel.metadata.shared for kernel in gemms_of(arch, launch)]
    assert len(sizes) == 3 and max(sizes) <= SHARED_KB[arch] * 1024


@pytest.mark.parametrize("arch", ["sm_89", "gfx942"])
def test_a_tile_that_is_too_large_is_cut_down_to_fit(arch):
    problem = LinearProblem(512, 1024, 1024, "a16w4", torch.float16)
    largest = Choice("direct", {"block_m": 128, "block_n": 64, "block_k": 1024, "num_stages": 3}, "portable")
    kernel = compiled_linear(problem, fp4gemm.resolve(problem, arch, route=largest), arch)
    assert kernel.metadata.shared <= SHARED_KB[arch] * 1024


def test_teams_load_a_step_ahead_and_share_nothing_until_the_end():
    problem = LinearProblem(16, 6144, 4096)
    ptx = compiled_linear(problem, fp4gemm.resolve(problem, "sm_80"), "sm_80").asm["ptx"]
    loop = ptx[: ptx.rindex("mma.sync")]
    assert not re.search(r"shfl\.|bar\.sync|(ld|st)\.shared", loop)
    assert " bra" in loop[loop.rindex("ld.global") : loop.index("mma.sync")]


@pytest.mark.newest_triton
def test_no_wgmma_is_left_running_while_its_registers_are_decoded_into():
    problem = LinearProblem(64, 28672, 4096)
    ptx = compiled_linear(problem, fp4gemm.resolve(problem, "sm_90"), "sm_90").asm["ptx"]
    assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", ptx)) == {"0"}
    assert ".ftz" not in ptx  # scale 0, and the decoding itself, are subnormal
