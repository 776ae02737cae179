"""Operands for a problem, and ways to run or only compile it."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fp4gemm
from fp4gemm import MXFP4Tensor
from fp4gemm.backends.gfx950.routes import GFX950
from fp4gemm.backends.registry import named_target
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import LinearOperands, MoeOperands
from fp4gemm.sim.standins.triton_driver import SimulatedDriver
from tests.support import exact_values, excess_error


def random_weight(*shape, layout="aiter"):
    """Values of about one over the square root of K, drawn as bytes because that is quick."""
    *rows, k = shape
    usual = 125 - k.bit_length() // 2
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    scales = torch.randint(usual - 1, usual + 2, (*rows, k // 32), dtype=torch.uint8)
    return MXFP4Tensor.from_packed(data, scales).with_layout(layout)


def exact_product(x, w, precision="a4w4"):
    return (
        PRECISIONS[precision].round_activations(rotate_blocks(x, w.rotation), fp4gemm.Rounding()).double()
        @ exact_values(*w.to_packed()).T
    )


def check_in_simulator(problem, choice):
    x, w = (
        torch.randn(problem.m, problem.k).to(problem.dtype),
        random_weight(problem.n, problem.k, layout=problem.layout),
    )
    w = replace(w, rotation=problem.rotation)
    with fp4gemm.sim.gfx950():
        y = fp4gemm.linear(x, w, precision=problem.precision, route=choice)
    assert excess_error(y, exact_product(x, w, problem.precision)) < 1e-6, (problem, choice)


def moe_operands(ids, experts, inter, hidden):
    x, weights = torch.randn(len(ids), hidden).bfloat16(), torch.rand(ids.shape)
    return (
        x,
        random_weight(experts, 2 * inter, hidden),
        random_weight(experts, hidden, inter),
        weights,
        ids.int(),
    )


def launch_on_blanks(problem, choice):
    """Calls a Triton route's launcher at the problem's true size, on memory that nothing may touch."""

    def blank(*shape, dtype=problem.dtype):
        return torch.empty(shape, dtype=dtype)

    def weight(*shape):
        values = torch.Size(shape).numel()
        data, scales = blank(values // 2, dtype=torch.uint8), blank(values // 32, dtype=torch.uint8)
        return MXFP4Tensor(data, scales, torch.Size(shape), problem.layout)

    m, n, k = problem.m, problem.n, problem.k
    builder = GFX950.find(problem.op, choice.route).build
    launch = builder(problem, named_target("gfx950"), **choice.config)
    if problem.op == "linear":
        launch(
            LinearOperands(blank(m, k), weight(n, k), problem.bias and blank(n, dtype=problem.bias)),
            blank(m, n),
        )
        return
    experts, slots = problem.experts, (m, problem.top_k)
    operands = MoeOperands(
        blank(m, k),
        weight(experts, problem.activation.projections * n, k),
        weight(experts, k, n),
        blank(*slots, dtype=problem.topk_weights),
        blank(*slots, dtype=problem.topk_ids),
        problem.gate_up_bias and blank(experts, 2 * n, dtype=problem.gate_up_bias),
        problem.down_bias and blank(experts, k, dtype=problem.down_bias),
        problem.expert_map and blank(experts, dtype=problem.expert_map),
    )
    launch(operands, blank(m, k))


def compiled_launches(problem, choice):
    """The simulator's record of what a choice compiles to."""
    with fp4gemm.sim.gfx950(execute=False) as run:
        launch_on_blanks(problem, choice)
    return run.launches


def triton_target(arch):
    return GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)


@contextmanager
def only_compiling(arch, wanted=lambda name: True):
    """Collects Triton's compiled kernels for an architecture in place of launching them."""
    kernels, run = [], triton.JITFunction.run

    def compile_kernel(function, *args, warmup, **options):
        if wanted(function.__name__):
            kernels.append(run(function, *args, warmup=True, **options))

    with (
        fp4gemm.sim.gfx950(execute=False),
        mock.patch.object(SimulatedDriver, "get_current_target", lambda driver: triton_target(arch)),
        mock.patch.object(SimulatedDriver, "get_current_device", lambda driver: arch),
        mock.patch.object(triton.JITFunction, "run", compile_kernel),
    ):
        yield kernels
