"""What holds from one call to the next: bits, memory, compilation, graphs, streams and threads."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import LinearProblem, MoeProblem, MXFP4Tensor
from tests.contract.cases import (
    EXPERTS,
    HIDDEN,
    INTER,
    MANY_ROWS,
    TOP_K,
    K,
    Layer,
    M,
    N,
    assert_accurate,
    exact_linear,
    exact_moe,
    normal,
    random_layer,
    random_weight,
    scaled_blocks,
    scaled_weight,
    spread,
)
from tests.contract.probes import Allocations, captured, forbid_compiling, guarded, same_bits, strided
from tests.contract.routes import on_routes


class LinearCalls:
    op = staticmethod(fp4gemm.linear)
    problem = LinearProblem(M, N, K)

    @staticmethod
    def draw(m):
        return normal(m, K), random_weight(N, K)

    @staticmethod
    def exact(args):
        return exact_linear(*args)


class UnquantisedCalls(LinearCalls):
    """For `one_pass`, which takes no other precision."""

    op = staticmethod(functools.partial(fp4gemm.linear, precision="a16w4"))
    problem = LinearProblem(M, N, K, "a16w4")

    @staticmethod
    def exact(args):
        return exact_linear(*args, precision="a16w4")


class MoeCalls:
    op = staticmethod(fp4gemm.moe)
    problem = MoeProblem(M, INTER, HIDDEN, EXPERTS, TOP_K)
    draw = staticmethod(random_layer)

    @staticmethod
    def exact(args):
        return exact_moe(Layer(*args))


def buffers(args):
    return [t for arg in args for t in ((arg.data, arg.scales) if isinstance(arg, MXFP4Tensor) else (arg,))]


def overwrite(placed, route, args):
    for old, new in zip(buffers(placed), buffers(map(route.put, args)), strict=True):
        old.copy_(new)


def on_both_ops(**selection):
    """Runs a test, which takes `calls`, on the routes of `linear` and on those of `moe`."""
    cases = [
        pytest.param(calls, *case.values, id=f"{calls.problem.op}-{case.id}", marks=case.marks)
        for calls, only in ((LinearCalls, None), (UnquantisedCalls, "one_pass"), (MoeCalls, None))
        for case in on_routes(calls.problem.op, only=only, **selection).args[1]
    ]
    return pytest.mark.parametrize(("calls", "route"), cases, indirect=["route"])


@on_both_ops()
@pytest.mark.parametrize("m", [M, MANY_ROWS])
def test_the_same_call_gives_the_same_bits_and_changes_no_input(calls, route, m):
    placed = [route.put(arg) for arg in calls.draw(m)]
    before = [buffer.clone() for buffer in buffers(placed)]
    first, *later = (route.launch(calls.op, *placed) for _ in range(20 if route.place == "gpu" else 2))
    assert all(same_bits(first, y) for y in later)
    assert all(map(same_bits, before, buffers(placed)))


@on_both_ops()
def test_results_are_fresh_and_nothing_is_cached_by_address(calls, route):
    old, new = calls.draw(M), calls.draw(M)
    expected = calls.exact(old), calls.exact(new)
    placed = [route.put(arg) for arg in old]
    first = route.launch(calls.op, *placed)
    overwrite(placed, route, new)
    second = route.launch(calls.op, *placed)
    assert_accurate(first, expected[0])
    assert_accurate(second, expected[1])


@on_both_ops(without=["torch"])
def test_a_new_m_compiles_nothing(calls, route):
    placed = [route.put(arg) for arg in calls.draw(2048)]
    problem = replace(calls.problem, layout=placed[1].layout)
    choices = [fp4gemm.resolve(replace(problem, m=m), route.arch, route=route.choice) for m in range(1, 2049)]
    assert len(set(choices)) <= 16  # the rule keeps to a few tiles

    def launch(m):
        calls.op(*(arg[:m] if isinstance(arg, torch.Tensor) else arg for arg in placed), route=choices[M - 1])

    with route.running(execute=False):
        launch(M)
        if choices[M - 1].config.get("fused_sort"):
            launch(17)  # past 16 tokens the sort is a kernel of its own
        if tokens := choices[M - 1].config.get("combine_tokens"):
            launch(tokens + 1)  # and past these the combine
        with forbid_compiling():
            for m in [*range(1, 70), *range(70, 2049, 1 if route.place == "gpu" else 23), 2048]:
                launch(m)


@on_routes("linear", without=["torch", "blas"])
def test_linear_allocates_only_what_it_must(route):
    m, n = 256, 4096  # a copy of this weight would be larger than the quantised activations
    x, w = route.put(normal(m, K)), route.put(random_weight(n, K))
    config = fp4gemm.resolve(LinearProblem(m, n, K, layout=w.layout), route.arch, route=route.choice).config
    out = x.new_empty(m, n)

    def allocated(x, **options):
        with Allocations() as allocations:
            route.launch(fp4gemm.linear, x, w, **options)
        return sum(allocations.sizes)

    with route.running(execute=False):
        allocated(x)
        scratch = allocated(x, out=out)
        assert allocated(x) == scratch + out.nbytes
        assert allocated(strided(x), out=out) == allocated(guarded(x, shift=1), out=out) == scratch + x.nbytes
    splits = config.get("splits", 1)
    partials = (
        splits * m * n * 4 if route.name == "split_k" or (route.form == "portable" and splits > 1) else 0
    )
    quantised = x.nbytes if route.name in ("two_pass", "hip_asm") else 0
    assert scratch <= partials + quantised


@on_both_ops(places=["gpu"])
def test_a_graph_replays_with_new_inputs_after_a_larger_call(calls, route):
    placed = [route.put(arg) for arg in calls.draw(4)]
    graph, y = captured(lambda: route.launch(calls.op, *placed))
    for span in 0, 0, 60:
        route.call(calls.op, *calls.draw(4096))
        # New tokens, weights and routing, and at last scales too far apart for any fast path.
        x, w, *rest = calls.draw(4)
        exponents = spread(x.shape[1] // 32, span)
        args = scaled_blocks(x, exponents), scaled_weight(w, -exponents), *rest
        overwrite(placed, route, args)
        graph.replay()
        assert_accurate(y, calls.exact(args))


@on_both_ops(places=["gpu"])
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_no_rows_under_graph_capture(calls, route):
    placed = [route.put(arg) for arg in calls.draw(0)]
    graph, y = captured(lambda: route.launch(calls.op, *placed))
    graph.replay()
    assert y.shape == (0, HIDDEN if calls is MoeCalls else N)


@on_both_ops(places=["gpu"])
def test_two_streams_at_once(calls, route):
    jobs = [[route.put(arg) for arg in calls.draw(M)] for _ in range(2)]
    expected = [route.launch(calls.op, *args) for args in jobs]
    late_inputs = [torch.zeros_like(args[0]) for args in jobs]
    streams = [torch.cuda.Stream() for _ in jobs]
    torch.cuda.synchronize()
    # x arrives late on each stream, so that a kernel queued on any other would read zeros.
    for stream, x, args in zip(streams, late_inputs, jobs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            x.copy_(args[0])
    results = []
    for _ in range(10):
        for stream, x, args in zip(streams, late_inputs, jobs, strict=True):
            with torch.cuda.stream(stream):
                results.append(route.launch(calls.op, x, *args[1:]))
    torch.cuda.synchronize()
    assert all(map(same_bits, results, expected * 10))


@on_both_ops(places=["cpu", "gpu"])
def test_threads(calls, route):
    jobs = [[route.put(arg) for arg in calls.draw(m)] for m in (5, 6, 7, 7)]
    expected = [route.launch(calls.op, *args) for args in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(lambda args: route.launch(calls.op, *args), jobs * 10))
    assert all(map(same_bits, results, expected * 10))
