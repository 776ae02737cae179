"""The routes and configs that shapes with no row get, and the configs that are refused."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem, Rounding
from fp4gemm.backends.registry import named_target
from fp4gemm.routing.router import decide, routes_for

GFX950 = named_target("gfx950")
LAYERS = [
    *(LinearProblem(1, n, k) for n, k in [(1, 32), (576, 7168), (5760, 2880), (28672, 8192)]),
    *(MoeProblem(1, *sizes) for sizes in [(32, 32, 1, 1), (2880, 2880, 128, 4), (2048, 7168, 257, 9)]),
]
PREPARED = LinearProblem(1, 5760, 2880, layout="aiter")


def by_rule(problem, target=GFX950):
    return decide(problem, target, ()).choice


@pytest.mark.parametrize(
    ("shape", "route", "without_aiter"),
    [
        ((1, 28672, 8192), "direct", "direct"),
        ((64, 4096, 1024), "direct", "direct"),
        ((256, 4096, 1024), "direct", "direct"),
        ((257, 4096, 1024), "hip_asm", "two_pass"),
        ((128, 256, 1280), "hip_asm", "two_pass"),
        ((4096, 4096, 64), "two_pass", "two_pass"),
        ((4, 2048, 16384), "split_k", "split_k"),
        ((64, 28672, 8192), "hip_asm", "two_pass"),
        ((4096, 8192, 8192), "hip_asm", "two_pass"),
        ((4096, 2880, 2880), "two_pass", "two_pass"),
    ],
)
def test_the_linear_rule(shape, route, without_aiter):
    problem = LinearProblem(*shape, layout="aiter")
    assert by_rule(problem).route == route
    assert by_rule(problem, GFX950.lacking("aiter", "absent")).route == without_aiter


@pytest.mark.sim
def test_on_the_bound_of_small_shapes_direct_still_gains_more_than_the_clocks_error():
    problem = LinearProblem(256, 4096, 1024, layout="aiter")
    ruled, asm = fp4gemm.estimate(problem, by_rule(problem)), fp4gemm.estimate(problem, "hip_asm")
    assert ruled.us < (1 - asm.error.p90) * asm.us
    assert by_rule(replace(problem, rotation=32)).route == "hip_asm"


def test_the_moe_rule_never_takes_aiter():
    problem = MoeProblem(64, 256, 7168, 257, 9, layout="aiter", rounding=Rounding(ties="away"))
    assert fp4gemm.resolve(problem, "gfx950", route="aiter_ck").route == "aiter_ck"
    assert by_rule(problem).route == "two_stage"


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: f"{layer.op} {layer.n}x{layer.k}")
def test_powers_of_two_warm_every_m(layer):
    for m in (*range(1, 300), 511, 513, 1025, 3000, 8191):
        assert by_rule(replace(layer, m=m)) == by_rule(replace(layer, m=max(16, 1 << (m - 1).bit_length())))


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: f"{layer.op} {layer.n}x{layer.k}")
def test_every_route_completes_to_a_config_that_it_accepts(layer):
    routes = [route for route in routes_for(layer.op, "gfx950") if not route.needs]
    forms = itertools.product(
        (1, 17, 64, 128, 700, 8192),
        ("a4w4", "a8w4", "a16w4"),
        (torch.bfloat16, torch.float16),
        ("plain", "aiter"),
    )
    for route, (m, precision, dtype, layout) in itertools.product(routes, forms):
        problem = replace(layer, m=m, precision=precision, dtype=dtype, layout=layout)
        config = route.configure({}, problem, GFX950)
        assert route.configure(config, problem, GFX950) == config
        for candidate in route.candidates(problem, GFX950):
            assert all(value in route.options[option] for option, value in candidate.items())


@pytest.mark.parametrize(("version", "fits"), [("3.6.0", True), ("3.7.0", False), ("3.10.1+git", False)])
def test_tritons_own_loop_keeps_one_more_step_in_lds_after_3_6(monkeypatch, version, fits):
    monkeypatch.setattr("fp4gemm.backends.gfx950.tiles.triton_version", lambda: version)
    tile = {"block_m": 256, "block_n": 256, "block_k": 256, "num_warps": 8, "num_stages": 3, "lds_stages": 0}
    with nullcontext() if fits else pytest.raises(ValueError, match="needs 208896 bytes of LDS"):
        fp4gemm.resolve(PREPARED, "gfx950", route=Choice("two_pass", tile))


@pytest.mark.parametrize(
    ("problem", "choice", "message"),
    [
        (LAYERS[2], Choice("direct", {"block_m": 128, "block_k": 1024}), "LDS"),
        (LAYERS[2], Choice("two_pass", {"block_m": 256, "block_n": 256, "num_warps": 4}), "would spill"),
        (
            replace(LAYERS[2], precision="a16w4"),
            Choice("direct", {"block_n": 32, "num_warps": 8}),
            "miscompiles",
        ),
        (
            replace(LAYERS[5], precision="a16w4"),
            Choice("two_stage", {"block_n": 64, "num_warps": 8}),
            "miscompiles",
        ),
        (LAYERS[2], Choice("two_pass", {"lds_stages": 2}), "only prepared weights"),
        (PREPARED, Choice("direct", {"lds_stages": 2, "block_m": 8}), "too small for the ring"),
        (
            PREPARED,
            Choice("direct", {"lds_stages": 2, "block_k": 128}),
            "too small for the ring",
        ),
        (PREPARED, Choice("two_pass", {"lds_stages": 3, "block_m": 256, "block_n": 256}), "bytes of LDS"),
        (
            PREPARED,
            Choice("two_pass", {"lds_stages": 2, "block_m": 256, "block_n": 256, "num_warps": 2}),
            "would spill",
        ),
        (LAYERS[5], Choice("two_stage", {"fused_sort": True}), "fused_sort needs lds_stages"),
        (LAYERS[5], Choice("two_stage", {"block_m": 64, "busy_block_m": 32}), "less than block_m"),
        (LAYERS[5], Choice("two_stage", {"busy_block_m": 256, "down_num_warps": 1}), "would spill"),
        (replace(LAYERS[2], layout="hopper"), Choice("direct", form="portable"), "layout is 'hopper'"),
        (replace(LAYERS[5], layout="hopper"), Choice("two_stage", form="portable"), "layout is 'hopper'"),
        (LinearProblem(1, 2**22 + 1, 32), Choice("direct"), "N is 4194305"),
        (MoeProblem(1, 2**16, 2**15, 1, 1), Choice("two_stage"), "2 GiB for one expert"),
    ],
)
def test_what_a_kernel_cannot_do_is_refused_with_its_cause(problem, choice, message):
    with pytest.raises(ValueError, match=message):
        fp4gemm.resolve(problem, "gfx950", route=choice)
