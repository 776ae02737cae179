"""The LDS ring: what it keeps in flight, and that any config of it is right."""

import random
import re

import pytest
import torch

from fp4gemm import Choice, LinearProblem
from fp4gemm.backends.gfx950.routes import GFX950
from fp4gemm.backends.registry import named_target
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.files import shipped_rows
from fp4gemm.tools.leaderboard.boards import MOE_BOARD
from tests.gfx950.calls import check_in_simulator, launch_on_blanks, only_compiling

WITHOUT_AITER = named_target("gfx950").lacking("aiter", "absent")
READ_WEIGHTS_ONCE = [
    LinearProblem(32, 28672, 8192, layout="aiter"),
    LinearProblem(16, 28672, 8192, "a8w4", layout="aiter"),
    LinearProblem(1, 201088, 2880, "a16w4", layout="aiter"),
    LinearProblem(16, 8192, 28672, layout="aiter"),
    LinearProblem(64, 28672, 8192, "a8w4", layout="aiter"),
    *(problem for problem in MOE_BOARD.benchmarks if problem.m * problem.top_k <= 32 * problem.experts),
]


def k_loops(assembly):
    """The text of each loop that multiplies and is one block of code."""
    loops = re.finditer(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)s_cbranch_\w+ \1$", assembly, re.M | re.S)
    return [loop[2] for loop in loops if "v_mfma" in loop[2]]


@pytest.mark.newest_triton
@pytest.mark.parametrize(
    "problem", READ_WEIGHTS_ONCE, ids=lambda p: f"{p.op} {p.m}x{p.n}x{p.k} {p.precision}"
)
def test_a_loop_that_reads_weights_once_keeps_two_steps_in_flight(problem):
    with only_compiling("gfx950") as kernels:
        launch_on_blanks(problem, decide(problem, WITHOUT_AITER, shipped_rows()).choice)
    (kernel,) = (each for each in kernels if each.name.endswith(("_gemm", "gate_up")))
    loops = k_loops(kernel.asm["amdgcn"])
    assert loops
    for loop in loops:
        # A load that some waves branch round would make their waits too short.
        assert "s_cbranch" not in loop
        loads = re.findall(r"(?:buffer|global)_load.*", loop)
        steps = loop.count("s_barrier") // 2  # the compiler may unroll
        assert all(re.search(r" lds\b", load) for load in loads)
        assert min(map(int, re.findall(r"vmcnt\((\d+)\)", loop))) >= 2 * len(loads) // steps > 0


@pytest.mark.sim
@pytest.mark.newest_triton
@pytest.mark.parametrize("steps", [2, 3, 4])
def test_every_step_is_waited_for_whether_or_not_the_ring_refills(steps):
    """With no more steps than stages nothing is refilled, so fewer loads are in flight at each later wait."""
    config = {"block_m": 16, "block_n": 64, "block_k": 256, "num_warps": 2, "lds_stages": 3}
    check_in_simulator(LinearProblem(16, 64, 256 * steps, layout="aiter"), Choice("direct", config))


@pytest.mark.sim
@pytest.mark.newest_triton
@pytest.mark.parametrize("seed", range(10))
def test_a_random_config(seed):
    pick = random.Random(seed).choice
    sizes = pick([1, 19, 130]), pick([5, 130, 256]), pick([224, 1024, 2080, 3072])
    forms = ("a4w4", "a8w4", "a16w4")[seed % 3], pick([torch.bfloat16, torch.float16]), "aiter"
    problem = LinearProblem(*sizes, *forms, rotation=pick([None, None, 32]))
    route = GFX950.find("linear", pick(["direct", "split_k", "two_pass"]))
    configs = ({option: pick(values) for option, values in route.options.items()} for _ in range(10000))
    config = next(each for each in configs if each["lds_stages"] and not route.rejects(each, problem, None))
    check_in_simulator(problem, Choice(route.name, config))
