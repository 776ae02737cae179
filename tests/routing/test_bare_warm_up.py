"""`fp4gemm.warm_up`, for callers with weights and no modules."""

import functools
import gc
import threading
import weakref
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import LinearProblem, MoeProblem
from fp4gemm.backends.registry import named_target
from fp4gemm.ops import compiling, warming
from fp4gemm.ops.compiling import FirstCall, make_first_calls
from fp4gemm.routing.router import decide, deciding_sizes
from fp4gemm.routing.table.row import Row
from tests.contract.probes import forbid_compiling
from tests.nn.layers import half, random_weight
from tests.support import excess_error


@pytest.mark.parametrize(
    ("arch", "problem"),
    [
        ("sm_90", LinearProblem(1500, 4096, 1024, layout="hopper")),
        ("sm_90", MoeProblem(800, 512, 1024, 32, 4, layout="hopper")),
        ("sm_80", LinearProblem(1500, 4096, 1024)),
        ("gfx950", LinearProblem(1100, 4096, 1024, "a8w4", layout="aiter")),
    ],
)
def test_the_deciding_sizes_reach_every_choice(arch, problem):
    # One size, in the midst of those that the rule takes as one.
    sizes = {"m": (1001, 1001), "n": (4096, 4096), "k": (1024, 1024)}
    rows = [Row(arch, "linear", sizes, "direct", {"block_m": 32}, problem.precision)]
    choices = {
        m: decide(replace(problem, m=m), named_target(arch), rows).choice for m in range(1, problem.m + 1)
    }
    changes = {m for m in choices if choices[m] != choices.get(m - 1)}
    assert len(changes) > 3 and changes <= set(deciding_sizes(problem, rows))
    assert problem.op == "moe" or {1001, 1002} <= changes


def test_a_huge_max_tokens_has_few_deciding_sizes():
    assert len(deciding_sizes(LinearProblem(2**30, 64, 64), ())) < 4000


def test_the_example_gives_zeros_and_later_calls_do_not():
    x, w, results = half(3, 64), random_weight(8, 64), []
    fp4gemm.warm_up(lambda: results.append(fp4gemm.linear(x, w, precision="a16w4")), max_tokens=2)
    assert results[0].shape == (3, 8) and not results[0].any()
    y = fp4gemm.linear(x, w, precision="a16w4")
    assert excess_error(y, x.double() @ w.dequantize(torch.float64).T) < 1e-3


def test_equal_layers_count_once_and_progress_is_shown(monkeypatch, capsys):
    monkeypatch.setattr(warming, "_PROGRESS_SECONDS", 0)
    weights = [random_weight(n, 64) for n in (8, 8, 16)]

    def example():
        for tokens, w in enumerate(weights, 1):
            fp4gemm.linear(half(tokens, 64), w)

    fp4gemm.warm_up(example, progress=False)
    assert capsys.readouterr().err == ""
    fp4gemm.warm_up(example)
    assert "warmed up 2 of 2 configs" in capsys.readouterr().err


def test_no_weight_is_kept_alive():
    weights = [random_weight(8, 64)]
    data = weakref.ref(weights[0].data)
    fp4gemm.warm_up(lambda: fp4gemm.linear(half(1, 64), weights[0]), max_tokens=1)
    weights.clear()
    gc.collect()
    assert data() is None


def test_bad_arguments_are_named_and_leave_calls_working():
    x, w = half(1, 64), random_weight(8, 64)
    with pytest.raises(TypeError, match=r"example is .*; it must be a function"):
        fp4gemm.warm_up([w])
    with pytest.raises(ValueError, match=r"max_tokens is 2\.0"):
        fp4gemm.warm_up(lambda: fp4gemm.linear(x, w), max_tokens=2.0)
    with pytest.raises(ValueError, match="called neither linear nor moe"):
        fp4gemm.warm_up(lambda: fp4gemm.linear(x[:0], w))
    with pytest.raises(ValueError, match="w has K = 64"):
        fp4gemm.warm_up(lambda: fp4gemm.linear(x[:, :32], w))
    assert fp4gemm.linear(x, w).any()


def test_compilers_run_at_once_and_launches_on_the_callers_thread(monkeypatch):
    monkeypatch.setattr(compiling, "COMPILER_JOBS", 3)
    together, launchers = threading.Barrier(3, timeout=30), []
    call = FirstCall(together.wait, lambda: launchers.append(threading.current_thread()))
    make_first_calls([call] * 3, lambda: None)
    assert launchers == [threading.current_thread()] * 3


def test_a_compilers_error_is_raised_and_its_call_is_not_made():
    launches = []
    with pytest.raises(ZeroDivisionError):
        make_first_calls([FirstCall(lambda: 1 / 0, lambda: launches.append(1))], lambda: None)
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "prepared", "most"), [("linear", True, 8192), ("moe", True, 8192), ("linear", False, 300)]
)
@pytest.mark.filterwarnings("ignore:this weight is not prepared")
def test_no_size_compiles_after_a_warm_up_on_a_gpu(op, prepared, most):
    def weight(*shape):
        w = random_weight(*shape).to("cuda")
        return w.prepare() if prepared else w

    # No other test has this K, so nothing is warm already.
    x = half(most + 1, 1184).cuda()
    if op == "linear":
        layer = functools.partial(fp4gemm.linear, w=weight(2048, 1184), bias=half(2048).cuda())
        inputs = {"x": x}
    else:
        layer = functools.partial(fp4gemm.moe, gate_up=weight(8, 256, 1184), down=weight(8, 1184, 128))
        ids = torch.randint(8, (most + 1, 2), device="cuda")
        inputs = {"x": x, "topk_weights": torch.rand_like(ids, dtype=torch.float32), "topk_ids": ids}

    def call(tokens, **options):
        return layer(**{name: tensor[:tokens] for name, tensor in inputs.items()}, **options)

    fp4gemm.warm_up(lambda: call(1), max_tokens=most)
    with forbid_compiling():
        for tokens in range(1, most + 1):
            y = call(tokens)
    assert y.isfinite().all() and y.any()
    with pytest.raises(AssertionError, match="new kernel"), forbid_compiling():
        call(1, rounding=fp4gemm.Rounding(scale="floor", ties="away"))
