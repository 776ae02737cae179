"""The routes and configs that shapes with no row get, and the configs that are refused."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem, Rounding
from fp4gemm.backends.gfx950.cost_model import COSTS
from fp4gemm.backends.gfx950.kernels.specs import in_bands
from fp4gemm.backends.registry import named_target
from fp4gemm.routing.router import decide, deciding_sizes, routes_for
from fp4gemm.tools.harness.shapes import named_problems
from fp4gemm.tools.tune.search import add_variations, plan_search
from scripts.gfx950_costs.fit import ESTIMATES, log_errors, read_samples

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
        ((4096, 4096, 64), "direct", "direct"),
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


@pytest.mark.parametrize("shape", [(8192, 10240, 8192), (8192, 8192, 28672), (4096, 28672, 4096)])
def test_a_large_a8w4_layer_is_multiplied_in_bands(shape):
    config = by_rule(LinearProblem(*shape, "a8w4", layout="aiter")).config
    assert in_bands(config["block_m"], 8, config)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("shape", "rival"),
    [
        ((64, 8192, 8192, "a4w4"), "split_k"),
        ((256, 4096, 1024, "a4w4"), "hip_asm"),
        ((128, 8192, 28672, "a16w4"), "direct"),
    ],
)
def test_the_rule_gains_more_than_the_clocks_error_on_a_rival_route(shape, rival):
    problem = LinearProblem(*shape, layout="aiter")
    ruled, other = fp4gemm.estimate(problem, by_rule(problem)), fp4gemm.estimate(problem, rival)
    assert ruled.us < (1 - other.error.p90) * other.us


def test_the_cost_model_follows_the_estimates_that_it_was_fitted_to():
    errors = np.abs(np.expm1(log_errors(read_samples(), COSTS)))
    assert np.median(errors) < 0.06 and np.quantile(errors, 0.9) < 0.15


def test_no_held_out_layer_is_among_those_estimates():
    held_out = named_problems(str(ESTIMATES.with_name("held_out.csv")), "aiter")
    fitted = {(sample.problem.n, sample.problem.k) for sample in read_samples()}
    assert len(held_out) == 60 and not fitted & {(p.n, p.k) for p in held_out}


@pytest.mark.parametrize("layer", [LAYERS[3], LAYERS[6]], ids=lambda layer: layer.op)
def test_the_search_varies_its_leader_and_leaves_out_what_is_hopeless(layer):
    search = plan_search(replace(layer, m=4096, precision="a8w4", layout="aiter"), GFX950, ())
    first = len(search.candidates)
    search.first_us[search.rule] = 1.0
    add_variations(search, GFX950, leaders=1)
    assert first < len(search.candidates) < 20
    assert all(each.route == search.rule.route and each.config["block_m"] >= 32 for each in search.candidates)


def test_the_moe_rule_never_takes_aiter():
    problem = MoeProblem(64, 256, 7168, 257, 9, layout="aiter", rounding=Rounding(ties="away"))
    assert fp4gemm.resolve(problem, "gfx950", route="aiter_ck").route == "aiter_ck"
    assert by_rule(problem).route == "two_stage"


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: f"{layer.op} {layer.n}x{layer.k}")
def test_few_kernels_serve_every_m(layer):
    layer = replace(layer, m=8192, layout="aiter")
    choices = {
        by_rule(replace(layer, m=m), GFX950.lacking("aiter", "absent")) for m in deciding_sizes(layer, ())
    }
    assert len(choices) <= 20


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
        if (route.name, layout) == ("per_token", "plain"):
            continue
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
            Choice("two_pass", {"lds_stages": 2, "block_m": 16, "block_k": 128, "num_warps": 8}),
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
