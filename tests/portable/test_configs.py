"""The contract runs each route's usual configs on a GPU. These are the others, and a few in the simulator."""

import random
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, ReLU2
from fp4gemm.backends.portable.tiles import DOWN_OPTIONS, LINEAR_OPTIONS, TILE_OPTIONS
from fp4gemm.backends.registry import named_target
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import route_of, row_problems
from fp4gemm.routing.table.files import shipped_rows
from tests.cli.invoke import invoke
from tests.contract.cases import check_linear, check_moe, normal, random_layer, random_weight
from tests.contract.probes import Allocations
from tests.contract.routes import Runner
from tests.contract.test_seen_values import check_reads_back

PRECISIONS = ("a4w4", "a8w4", "a16w4")


def runner(device, name, layout="plain", **config):
    return Runner("sim" if device == "cpu" else "gpu", name, "portable", layout, config)


@pytest.mark.parametrize(
    ("name", "layout", "precision", "dtype"),
    [
        ("direct", "plain", "a8w4", torch.bfloat16),
        ("split_k", "aiter", "a4w4", torch.bfloat16),
        ("two_pass", "plain", "a16w4", torch.float16),
    ],
)
def test_a_ragged_linear(device, running, name, layout, precision, dtype):
    x, w, bias = normal(19, 608, dtype=dtype), replace(random_weight(77, 608), rotation=32), torch.randn(77)
    with running():
        check_linear(runner(device, name, layout), x, w, bias, precision=precision)


@pytest.mark.parametrize(
    ("name", "layout", "precision", "dtype", "m"),
    [("direct", "plain", "a4w4", torch.bfloat16, 19), ("split_k", "aiter", "a16w4", torch.float16, 3)],
)
def test_teams_take_ragged_strips_and_steps(device, running, name, layout, precision, dtype, m):
    x, w, bias = normal(m, 608, dtype=dtype), random_weight(77, 608), torch.randn(77)
    with running():
        check_linear(runner(device, name, layout, block_n=48, warps_k=2), x, w, bias, precision=precision)


@pytest.mark.parametrize("precision", ["a4w4", "a8w4"])
def test_it_rounds_as_the_definition_does(device, running, precision):
    with running():
        check_reads_back(runner(device, "two_pass"), precision, torch.bfloat16, None)


def test_a_ragged_moe_layer(device, running):
    layer = random_layer(37, 5, 160, 96, projections=1)
    with running():
        check_moe(runner(device, "two_stage", "aiter"), layer, activation=ReLU2(), down_bias=normal(5, 160))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_any_tile_is_cut_down_to_one_that_is_right(seed):
    draw = random.Random(seed)
    config = {option: draw.choice(values) for option, values in TILE_OPTIONS.items()}
    precision, dtype = draw.choice(PRECISIONS), draw.choice([torch.bfloat16, torch.float16])
    if seed % 4:
        config |= {option: draw.choice(LINEAR_OPTIONS[option]) for option in ("block_m", "block_n")}
        config["warps_k"] = draw.choice((2, 4, 8)) if seed % 4 == 1 else 1
        route = runner("cuda", ("direct", "split_k", "two_pass")[seed % 3], **config)
        check_linear(route, normal(300, 4128, dtype=dtype), random_weight(600, 4128), precision=precision)
    else:
        config |= {option: draw.choice(values) for option, values in DOWN_OPTIONS.items()}
        check_moe(runner("cuda", "two_stage", **config), random_layer(90, dtype=dtype), precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16, torch.float32])
def test_blas_works_in_slabs_of_bounded_size(bias_dtype):
    x, w = normal(4096, 512), random_weight(2100, 512)
    with Allocations() as allocations:
        fp4gemm.linear(x.cuda()[:1], w.to("cuda"), route=Choice("blas", {"slab_mb": 1}, "portable"))
    assert max(set(allocations.sizes) - {x.nbytes}) <= 1 << 20
    check_linear(runner("cuda", "blas", slab_mb=1), x, w, bias_dtype and normal(2100, dtype=bias_dtype))


@pytest.mark.parametrize(
    ("m", "n", "k", "precision", "route"),
    [
        (1, 4096, 4096, "a4w4", "direct"),
        (16, 4096, 4096, "a16w4", "direct"),
        (16, 28672, 4096, "a4w4", "direct"),
        (32, 4096, 4096, "a8w4", "direct"),
        (32, 4096, 14336, "a8w4", "two_pass"),
        (128, 4096, 4096, "a16w4", "two_pass"),
        (2048, 4096, 4096, "a8w4", "blas"),
    ],
)
def test_the_rule(m, n, k, precision, route):
    choice = fp4gemm.resolve(LinearProblem(m, n, k, precision), "sm_80")
    assert (choice.route, choice.form) == (route, "portable")


def test_costly_rounding_gets_a_launch_of_its_own():
    assert fp4gemm.resolve(LinearProblem(16, 4096, 14336), "sm_80").route == "direct"
    assert fp4gemm.resolve(LinearProblem(16, 4096, 14336, rotation=32), "sm_80").route == "two_pass"
    assert fp4gemm.resolve(LinearProblem(16, 4096, 14336), "gfx942").route == "two_pass"


def test_the_rule_uses_the_gpus_own_size():
    problem, usual = LinearProblem(64, 4096, 4096), named_target("sm_89")
    small, large = (decide(problem, replace(usual, compute_units=sms), ()).config for sms in (32, 142))
    assert small["splits"] < large["splits"]
    assert decide(problem, replace(usual, shared_bytes=48 << 10), ()).config["block_k"] < large["block_k"]


def test_it_takes_every_gfx950_row_and_drops_what_is_amds():
    for row in (row for row in shipped_rows() if row.arch == "gfx950" and not route_of(row).needs):
        problem = row_problems(row)[-1]
        native = fp4gemm.resolve(problem, "gfx950")
        config = fp4gemm.resolve(problem, "sm_90", route=replace(native, form="portable")).config
        assert config.keys() <= {*LINEAR_OPTIONS, *DOWN_OPTIONS, "splits"}
        assert config.get("splits") == native.config.get("splits") or row.route == "two_pass"


def test_tune_can_be_given_the_portable_routes():
    counts = [
        invoke(f"tune 16x4096x4096 --count sm_90 --route blas{flag}", expect)
        for flag, expect in (("", 1), (" --portable", 0))
    ]
    assert "unknown sm_90 route 'blas'" in counts[0] and "2 candidates" in counts[1]
    assert "gfx950 does not" in invoke("tune 16x4096x4096 --count gfx950 --portable", 1)
