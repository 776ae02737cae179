"""`aiter_ck` on stand-ins for aiter's kernels, on CK's own in the simulator, and on aiter on an MI355X."""

import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4gemm
from fp4gemm import Choice, MoeProblem, Rounding, SwiGLU
from fp4gemm.backends.gfx950.aiter import bridge
from fp4gemm.backends.gfx950.aiter.ck_moe import AITER_CK, AITER_STAGE_KERNELS
from fp4gemm.backends.gfx950.aiter.slots import distinct_slots
from fp4gemm.backends.registry import named_target
from scripts.rocm.ck_launcher import StageNotBuilt, install_ck_stages
from tests.aiter import stand_in
from tests.contract.cases import AWAY, exact_moe, golden_layer, random_layer
from tests.contract.probes import Allocations
from tests.contract.routes import GPU_ARCH, MARKS, Runner
from tests.support import golden

GFX950 = named_target("gfx950")
PROBLEM = MoeProblem(128, 512, 7168, 33, 9, layout="aiter", rounding=AWAY)
FLYDSL_REDUCE = "flydsl_moe2_afp4_wfp4_bf16_t64x256x256_reduce"
REAL = [pytest.param("installed", marks=pytest.mark.gpu)] if GPU_ARCH == "gfx950" else []
SIMULATED = [
    *(pytest.param(commit, marks=pytest.mark.sim) for commit in stand_in.COMMITS),
    pytest.param("ck", marks=[pytest.mark.sim, pytest.mark.rocm]),
]


@pytest.fixture(params=[*SIMULATED, *REAL])
def route(request):
    if request.param == "installed":
        if reason := bridge.why_aiter_is_missing():
            pytest.skip(reason)
        yield Runner("gpu", "aiter_ck")
    elif request.param == "ck":
        with fp4gemm.sim.gfx950() as run:
            stand_in.install(stand_in.COMMITS[0])
            install_ck_stages(run)
            yield Runner("sim", "aiter_ck")
    else:
        with fp4gemm.sim.gfx950():
            stand_in.install(request.param)
            yield Runner("sim", "aiter_ck")


def relative_error(y, exact):
    return ((y.double() - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).max()


def check(route, layer, **config):
    try:
        with Allocations(0xFF):
            y = route.moe(*layer, rounding=AWAY, route=Choice("aiter_ck", config))
    except StageNotBuilt as lack:
        pytest.skip(str(lack))
    # Each slot is rounded to bf16 and added in bf16. Another rounding of x would cost ten times this.
    assert relative_error(y, exact_moe(layer, rounding=AWAY)) <= 2**-7
    return y


@pytest.mark.parametrize("name", ["moe0", "moe1"])
@pytest.mark.parametrize("sorting", ["opus", "classic"])
def test_golden(route, name, sorting):
    arrays = golden(name)
    y = check(route, golden_layer(arrays), sorting=sorting)
    torch.testing.assert_close(y, arrays["out_contest"], rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("stage", "kernel"),
    [(stage, kernel) for stage, kernels in AITER_STAGE_KERNELS.items() for kernel in kernels],
)
def test_every_kernel_that_a_row_can_name(route, stage, kernel):
    check(route, random_layer(110, experts=3), **{stage: kernel})


@pytest.mark.parametrize("config", [{}, {"stage2": FLYDSL_REDUCE}], ids=["ck", "flydsl"])
def test_invalid_and_repeated_ids(route, config):
    ids = torch.tensor([[0, -1, 1, 1], [-1, -1, -1, -1], [8, 3, 2**32 + 1, 0], [3, 3, 3, 3]])
    weights = torch.where((ids >= 0) & (ids < 8), 0.25, torch.nan).bfloat16()
    y = check(route, random_layer(4)._replace(topk_weights=weights, topk_ids=ids), **config)
    assert not y[1].any()


@pytest.mark.sim
@pytest.mark.parametrize("trap", ["is_shuffled", "rounding"])
def test_the_stand_in_shows_aiters_silent_faults(trap, monkeypatch):
    with fp4gemm.sim.gfx950():
        stand_in.install(stand_in.COMMITS[1])
        if trap == "is_shuffled":
            monkeypatch.setattr(bridge, "_as_shuffled_bank", bridge._as_fp4)
        else:
            namesake = sys.modules["aiter"].fused_dynamic_mxfp4_quant_moe_sort
            sys.modules[
                "aiter.ops.triton.quant.fused_mxfp4_quant"
            ].fused_dynamic_mxfp4_quant_moe_sort = namesake
        layer = random_layer()
        y = Runner("sim", "aiter_ck").moe(*layer, rounding=AWAY)
    assert relative_error(y, exact_moe(layer, rounding=AWAY)) > 0.05


def test_the_stand_in_sorts_and_quantises_as_aiter_does():
    arrays = golden("sort")
    names = "sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids"
    ids, _, _, counts = buffers = [torch.empty_like(arrays[name]) for name in names]
    out = torch.ones(11, 256, dtype=torch.bfloat16)
    stand_in.moe_sorting_fwd(arrays["topk_ids"], arrays["topk_weights"], *buffers, out, 5, 32)
    rows = int(arrays["num_valid_ids"][0])
    for name, buffer, length in zip(names, buffers, (rows, rows, rows // 32, 2), strict=True):
        assert torch.equal(buffer[:length], arrays[name][:length])

    positions = stand_in.real_slots(ids, counts, 11)[0]
    for name, top_k in ("a1", 1), ("a2", 3):
        data, scales = stand_in.quantiser_with(AWAY)(arrays[f"{name}_x"], ids, counts, 11, top_k)
        assert torch.equal(data.view(torch.uint8), arrays[f"{name}_q"])
        ours, theirs = map(
            stand_in.unshuffle_scales, (scales.view(torch.uint8), arrays[f"{name}_scale_sorted"])
        )
        assert torch.equal(ours[positions], theirs[positions])


@pytest.mark.parametrize("place", [pytest.param(place, marks=MARKS[place]) for place in ("sim", "gpu")])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (9, 9), (40, 32)])
@settings(max_examples=4)
@given(seed=st.integers(0, 2**16), tokens=st.integers(1, 70))
def test_slots_become_distinct_and_keep_their_meaning(place, experts, top_k, seed, tokens):
    torch.manual_seed(seed)
    ids, weights = (
        torch.randint(-2, experts + 2, (tokens, top_k)),
        torch.randint(1, 99, (tokens, top_k)).float(),
    )
    runner = Runner(place, "aiter_ck")
    with runner.running():
        new_ids, new_weights = (
            t.cpu() for t in distinct_slots(runner.put(ids), runner.put(weights), experts)
        )

    def by_expert(ids, weights):
        return ((ids[..., None] == torch.arange(experts)) * weights[..., None]).sum(1)

    assert torch.equal(by_expert(new_ids, new_weights), by_expert(ids, weights))
    assert by_expert(new_ids, torch.ones_like(weights)).bool().sum(1).tolist() == [top_k] * tokens


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rounding": Rounding()}, "rounding is.*ties='even'.*only.*ties='away'"),
        ({"rounding": Rounding(scale="rceil", ties="away")}, "rounding is.*rceil"),
        ({"precision": "a16w4"}, "only 'a4w4'"),
        ({"dtype": torch.float16}, "only torch.bfloat16"),
        ({"layout": "plain"}, "layout is 'plain'"),
        ({"activation": SwiGLU(limit=7)}, "limit=7.0.*only SwiGLU.*limit=None"),
        ({"gate_up_bias": torch.float32}, "gate_up_bias is given"),
        ({"down_bias": torch.float32}, "down_bias is given"),
        ({"expert_map": torch.int32}, "expert_map is given"),
        ({"n": 1440}, "I is 1440"),
        ({"k": 2880}, "H is 2880"),
        ({"experts": 8}, "top_k is 9.*at most 8"),
        ({"experts": 384, "n": 2048}, "2 GiB"),
    ],
)
def test_it_declines_what_aiter_would_get_wrong(change, reason):
    with pytest.raises(ValueError, match=reason):
        fp4gemm.resolve(replace(PROBLEM, **change), "gfx950", route="aiter_ck")


def test_a_kernel_must_suit_block_m():
    with pytest.raises(ValueError, match="blocks of 64 rows, and block_m is 128"):
        fp4gemm.resolve(
            PROBLEM, "gfx950", route=Choice("aiter_ck", {"block_m": 128, "stage2": FLYDSL_REDUCE})
        )


SMALL, W32, W64, W128 = "64x32x32x128_1x1", *stand_in.WIDE
# Tokens, experts and I, with the block_m and stages that leaderboard entries chose there.
# Where they chose SMALL for stage 2 at I = 512 it races, and W32 stands in its place.
ENTRANTS = [
    (16, 257, 256, [(32, SMALL, SMALL)]),
    (128, 257, 256, [(32, SMALL, SMALL), (32, W32, SMALL)]),
    (512, 257, 256, [(32, SMALL, SMALL), (32, W32, SMALL)]),
    (16, 33, 512, [(32, SMALL, W32), (32, W32, W32)]),
    (128, 33, 512, [(32, SMALL, W32), (32, W32, W32), (64, W64, W64)]),
    (512, 33, 512, [(32, W32, W32), (64, W64, W64), (64, W64, FLYDSL_REDUCE), (128, W128, W128)]),
    (512, 33, 2048, [(128, W128, W128)]),
]


def test_the_small_down_kernel_is_neither_the_default_nor_accepted_where_it_races():
    small = Choice("aiter_ck", {"stage2": SMALL})
    assert fp4gemm.resolve(replace(PROBLEM, m=16, n=256), "gfx950", route=small).config["stage2"] == SMALL
    assert fp4gemm.resolve(replace(PROBLEM, m=16), "gfx950", route="aiter_ck").config["stage2"] == W32
    with pytest.raises(ValueError, match=f"I is 512.*before its loads have landed. Use {W32}"):
        fp4gemm.resolve(PROBLEM, "gfx950", route=small)


def test_a_stored_row_that_names_the_stage_which_never_ran_gets_the_wide_one():
    stored = Choice("aiter_ck", {"block_m": 128, "stage2": "64x128x128x128_1x1"})
    assert fp4gemm.resolve(PROBLEM, "gfx950", route=stored).config["stage2"] == W128


@pytest.mark.parametrize(("tokens", "experts", "inter", "chosen"), ENTRANTS)
def test_the_entries_choices_are_its_candidates_and_defaults(tokens, experts, inter, chosen):
    problem = replace(PROBLEM, m=tokens, experts=experts, n=inter)

    def stages(given):
        config = AITER_CK.configure(given, problem, GFX950)
        return config["block_m"], config["stage1"], config["stage2"]

    assert stages({}) in chosen
    assert set(map(stages, AITER_CK.candidates(problem, GFX950))) >= set(chosen)
    assert fp4gemm.resolve(problem, "gfx950").route != "aiter_ck"
