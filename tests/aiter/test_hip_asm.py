"""`hip_asm` with AMD's own code objects. tests/contract holds it to every route's promises as well."""

import sys
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem
from fp4gemm.backends.gfx950.aiter.asm_gemm import ASM_TILES, ASM_WHOLE_TILES, HIP_ASM
from fp4gemm.backends.gfx950.aiter.bridge import asm_kernel_name
from fp4gemm.backends.gfx950.builders import build_hip_asm
from fp4gemm.backends.registry import named_target
from fp4gemm.problem import LinearOperands
from tests.contract.cases import assert_accurate, exact_linear, normal, random_weight
from tests.contract.probes import Allocations, guarded
from tests.support import excess_error

GFX950 = named_target("gfx950")
PROBLEM = LinearProblem(256, 3072, 1536, layout="aiter")


def with_least_padding(w):
    """The weight as from_aiter takes it with the fewest rows of scales."""
    data, scales = w.to_aiter()
    return fp4gemm.MXFP4Tensor.from_aiter(data, scales[: len(data)])


@pytest.mark.sim
@pytest.mark.parametrize("tile", ASM_TILES)
def test_every_tile_on_ragged_edges_with_no_spare_memory(tile):
    height, width = ASM_TILES[tile]
    # The simulator refuses any access outside a tensor, so out, x and the scales need no padding.
    for m, n, k in (height + 5, width + 32, 768), (1, 32, 512 if tile == "256x256" else 256):
        n += -n % width if tile in ASM_WHOLE_TILES else 0
        x, w = normal(m, k), random_weight(n, k)
        with fp4gemm.sim.gfx950(), Allocations(0xFF):
            y = fp4gemm.linear(x, with_least_padding(w), route=Choice("hip_asm", {"tile": tile}))
        assert_accurate(y, exact_linear(x, w))


@pytest.mark.sim
@pytest.mark.parametrize("tile", ASM_WHOLE_TILES)
def test_the_tiles_refused_for_a_ragged_n_do_go_wrong_there(tile):
    problem = replace(PROBLEM, m=8, n=ASM_TILES[tile][1] + 32, k=512)
    with pytest.raises(ValueError, match=f"N is {problem.n}; tile {tile} needs a multiple of"):
        fp4gemm.resolve(problem, "gfx950", route=Choice("hip_asm", {"tile": tile}))
    x, w = normal(8, 512), random_weight(problem.n, 512)
    out = guarded(normal(8, problem.n))
    with fp4gemm.sim.gfx950():
        build_hip_asm(problem, GFX950, tile=tile)(LinearOperands(x, w.prepare()), out)
    assert excess_error(out, exact_linear(x, w)) > 0.1


@pytest.mark.sim
def test_the_tile_refused_for_a_short_k_does_read_out_of_bounds():
    problem = replace(PROBLEM, m=8, n=256, k=256)
    with pytest.raises(ValueError, match="K is 256; tile 256x256 needs at least 512"):
        fp4gemm.resolve(problem, "gfx950", route=Choice("hip_asm", {"tile": "256x256"}))
    with fp4gemm.sim.gfx950(), pytest.raises(fp4gemm.sim.OutOfBounds):
        launch = build_hip_asm(problem, GFX950, tile="256x256")
        launch(LinearOperands(normal(8, 256), random_weight(256, 256).prepare()), normal(8, 256))


@pytest.mark.sim
def test_two_launches_that_load_16_bytes_a_lane():
    x, w = normal(64, 1536), random_weight(256, 1536).with_layout("aiter")
    with fp4gemm.sim.gfx950() as run:
        fp4gemm.linear(x, w, route=Choice("hip_asm", {"tile": "32x128"}))
    assert [launch.name for launch in run.launches] == ["fp4gemm_quantize", asm_kernel_name("32x128")]
    assert run.load_widths(x) == {16: x.nbytes}
    # Once for each of the two M tiles. AMD's kernel also fetches, and drops, three steps past the end of K.
    assert run.load_widths(w.data) == {16: 2 * 256 * (1536 + 3 * 256) // 2}


@pytest.mark.sim
def test_aiter_is_given_typed_operands_a_named_kernel_and_no_split():
    calls = []

    def gemm_a4w4_asm(A, B, A_scale, B_scale, out, kernelName, *, bpreshuffle, log2_k_split):
        calls.append(([t.dtype for t in (A, B, A_scale, B_scale)], kernelName, bpreshuffle, log2_k_split))

    with fp4gemm.sim.gfx950():
        sys.modules["aiter.ops.gemm_op_a4w4"].gemm_a4w4_asm = gemm_a4w4_asm
        fp4gemm.linear(normal(4, 256), random_weight(32, 256).prepare(), route="hip_asm")
    dtypes = [torch.float4_e2m1fn_x2] * 2 + [torch.float8_e8m0fnu] * 2
    assert calls == [(dtypes, "_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128E", True, 0)]


@pytest.mark.sim
def test_without_aiter_the_router_takes_two_pass_and_a_forced_route_says_why():
    x, w = normal(4096, 1536), random_weight(3072, 1536).with_layout("aiter")

    def kernels(aiter, route=None):
        with fp4gemm.sim.gfx950(execute=False, aiter=aiter) as run:
            fp4gemm.linear(x, w, route=route)
        return [launch.name for launch in run.launches]

    assert "f4gemm" in kernels(None)[-1]
    assert kernels(False) == kernels(None, "two_pass")
    with pytest.raises(ValueError, match=r"'hip_asm' cannot run this call: aiter is not installed"):
        kernels(False, "hip_asm")
    assert "f4gemm" in kernels(None)[-1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"k": 2880}, "K is 2880.*multiple of 256"),
        ({"n": 48}, "N is 48.*multiple of 32"),
        ({"bias": torch.bfloat16}, "bias"),
        ({"dtype": torch.float16}, "float16"),
        ({"precision": "a16w4"}, "only 'a4w4'"),
        ({"layout": "plain"}, "layout is 'plain'"),
        ({"m": 2**15, "n": 2**15}, "2 GiB"),
        ({"n": 2**16, "k": 2**16}, "2 GiB"),
        ({"m": 2**16, "k": 2**16}, "2 GiB"),
    ],
)
def test_it_declines_what_the_asm_would_get_wrong(change, reason):
    problem = replace(PROBLEM, **change)
    with pytest.raises(ValueError, match=reason):
        fp4gemm.resolve(problem, "gfx950", route="hip_asm")
    assert fp4gemm.resolve(problem, "gfx950").route != "hip_asm"


@pytest.mark.parametrize(
    ("m", "n", "tile"),
    [(8, 2112, "32x128"), (64, 7168, "32x128"), (256, 3072, "32x128"), (4096, 8192, "256x256")],
)
def test_the_rule_agrees_with_aiters_tuned_rows(m, n, tile):
    assert HIP_ASM.configure({}, replace(PROBLEM, m=m, n=n), GFX950) == {"tile": tile}


@pytest.mark.parametrize("n", [32, 2880, 6400, 8192])
def test_the_rule_and_the_candidates_suit_n(n):
    problem = replace(PROBLEM, m=16384, n=n)
    for given in {}, *HIP_ASM.candidates(problem, GFX950):
        tile = HIP_ASM.configure(given, problem, GFX950)["tile"]
        assert tile not in ASM_WHOLE_TILES or n % ASM_TILES[tile][1] == 0


def test_the_tuner_is_offered_the_entries_tiles():
    assert {"32x128", "64x128"} <= {config["tile"] for config in HIP_ASM.candidates(PROBLEM, GFX950)}
