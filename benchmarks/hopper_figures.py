"""Prints the H100 figures that `fp4gemm bench` does not: python -m benchmarks.hopper_figures"""

import functools
import statistics

import torch

import fp4gemm
from fp4gemm import Choice, MoeProblem
from fp4gemm.tools.harness.cases import case_for
from tests.contract.cases import Layer, exact_linear, exact_moe, normal, random_layer, random_weight
from tests.sm90.neighbours import CALLS, held_sms

K = 7168


def with_outliers(x, factor):
    x = x.clone()
    x[:, 100::900] *= factor
    return x.cuda()


def linear_error(x, w, precision, steps):
    """Before the output is rounded: an fp32 bias takes away each row's exact result."""
    route, exact = Choice("two_pass", {"steps": steps, "splits": 1}), exact_linear(x, w, precision=precision)
    rest = [
        fp4gemm.linear(row, w, -wanted.float(), precision=precision, route=route)
        for row, wanted in zip(x, exact, strict=True)
    ]
    return (torch.stack(rest).double().norm() / exact.norm()).item()


def moe_error(layer, precision, fp8):
    """Beyond what rounding the output costs."""
    y = fp4gemm.moe(*layer, precision=precision, route=Choice("two_stage", {"fp8": fp8, "down": "sums"}))
    exact = exact_moe(layer, precision=precision)
    squares = [(result.double() - exact).square().sum() for result in (y, exact.to(y.dtype))]
    return ((squares[0] - squares[1]).clamp(min=0).sqrt() / exact.norm()).item()


def print_errors():
    torch.manual_seed(0)
    x, w = normal(16, K), random_weight(1024, K, device="cuda").prepare()
    tokens, *banks, weights, ids = random_layer(512, 16, K, 256, 8, device="cuda")
    rest = *(bank.prepare() for bank in banks), weights.cuda(), ids.cuda()
    for precision in "a4w4", "a8w4":
        for steps in 1, 2, 4:
            errors = (linear_error(with_outliers(x, f), w, precision, steps) for f in (1, 100, 3000))
            print(f"linear {precision}, fp32 every {128 * steps}:", *(f"{e:.1e}" for e in errors))
        for fp8 in True, False:
            errors = (
                moe_error(Layer(with_outliers(tokens, f), *rest), precision, fp8) for f in (1, 100, 3000)
            )
            print(f"moe {precision}, fp8 {fp8}:", *(f"{e:.1e}" for e in errors))


def print_moe_scratch():
    for experts, inter in (257, 256), (33, 512), (33, 2048):
        for tokens in 512, 5120:
            case = case_for(MoeProblem(tokens, inter, K, experts, 9, layout="hopper"), "cuda")
            call = functools.partial(case.run, case.x, "a4w4", None)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            scratch = -call().nbytes + torch.cuda.max_memory_allocated() - before
            print(f"moe {tokens}x{experts}x{inter}: {scratch / 1e6:.0f} MB of scratch")


def print_time_beside_held_sms():
    for name, (problem, route) in CALLS.items():
        case = case_for(problem, "cuda")
        call = functools.partial(case.run, case.x, problem.precision, route)
        alone = queued_us(call)
        with held_sms(16):
            shared = queued_us(call)
        print(f"{name}: {alone:.1f} us alone, and {shared / alone:.2f} times that beside 16 held SMs")


def queued_us(call):
    """The median of calls queued behind a pause, with a warm cache. It waits only for its own stream."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(21)]
    for start, end in events:
        torch.cuda._sleep(2_000_000)
        start.record()
        call()
        end.record()
    end.synchronize()
    return statistics.median(1e3 * start.elapsed_time(end) for start, end in events)


if __name__ == "__main__":
    print_time_beside_held_sms()
    print_errors()
    print_moe_scratch()
