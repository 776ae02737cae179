"""The two boards, as gpu-mode/reference-kernels defines them in problems/amd_202602."""

from dataclasses import dataclass, replace

from fp4gemm.format.rounding import Rounding
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.tools.estimate.calls import why_no_estimate
from fp4gemm.tools.harness.shapes import SUITES
from fp4gemm.tools.leaderboard.entries import GEMM_ROUNDING, MOE_ROUNDING

BOARD_GPU = "MI355X"


@dataclass(frozen=True)
class Board:
    key: str  # its name on our command line
    name: str  # its name on the server
    tolerance: float  # both absolute and relative
    time_limit_s: int
    tests: tuple[Problem, ...]
    benchmarks: tuple[Problem, ...]

    @property
    def op(self) -> str:
        return self.tests[0].op


def _gemm(m: int, n: int, k: int) -> Problem:
    return LinearProblem(m, n, k, layout="aiter", rounding=GEMM_ROUNDING)


def _moe(tokens: int, experts: int, hidden: int, inter: int, top_k: int) -> Problem:
    """`experts` and `top_k` count the shared expert."""
    return MoeProblem(tokens, inter, hidden, experts, top_k, layout="aiter", rounding=MOE_ROUNDING)


def _on_the_board(suite: str, rounding: Rounding) -> tuple[Problem, ...]:
    return tuple(replace(problem, layout="aiter", rounding=rounding) for problem in SUITES[suite])


GEMM_BOARD = Board(
    "gemm",
    "amd-mxfp4-mm",
    tolerance=0.01,
    time_limit_s=420,
    tests=(_gemm(8, 2112, 7168), _gemm(16, 3072, 1536), _gemm(64, 3072, 1536), _gemm(256, 2880, 512)),
    benchmarks=_on_the_board("contest", GEMM_ROUNDING),
)
MOE_BOARD = Board(
    "moe",
    "amd-moe-mxfp4",
    tolerance=0.05,
    time_limit_s=540,
    tests=(_moe(8, 257, 4096, 1024, 9), _moe(32, 33, 7168, 2048, 9), _moe(128, 65, 4096, 1536, 7)),
    benchmarks=_on_the_board("moe", MOE_ROUNDING),
)
BOARDS = {board.key: board for board in (GEMM_BOARD, MOE_BOARD)}


def board_problem(board: Board, sizes: Problem) -> Problem:
    """A shape of the user's own, as the board would pose it."""
    if sizes.op != board.op:
        form = "MxNxK" if board.op == "linear" else "MxIxHxEXPERTSxTOP_K"
        raise ValueError(f"{shape_label(sizes)} is not a shape of {board.name}; write {form}")
    if reason := why_no_estimate(sizes):
        raise ValueError(f"{shape_label(sizes)} has no estimate: {reason}")
    return replace(board.tests[0], **sizes_of(sizes))  # type: ignore[arg-type]


CUT_DOWN_LEAVES_OUT = {
    "gemm": "M was at most 64 and N under 512, so few tiles ran",
    "moe": "H was 512 and I 256, with 4 experts, top-2 and at most 72 tokens, so the K loops were short",
}


def cut_down(problem: Problem) -> Problem:
    """A shape that the simulator runs in a moment, for `check --quick`."""
    if isinstance(problem, LinearProblem):
        # K and the ragged end of N are kept: with them the kernel compiles as it does at full size.
        return replace(problem, m=min(problem.m, 64), n=256 + problem.n % 256)
    return replace(problem, m=min(problem.m, 72), n=256, k=512, experts=4, top_k=2)


def shape_label(problem: Problem) -> str:
    if isinstance(problem, LinearProblem):
        return f"M={problem.m} N={problem.n} K={problem.k}"
    return f"M={problem.m} E={problem.experts} H={problem.k} I={problem.n} top={problem.top_k}"
