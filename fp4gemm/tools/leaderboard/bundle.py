"""Builds the one file that the server takes: the board's rows, its kernels, and what launches them."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from fp4gemm.backends.gfx950.kernels.hip_source import read_hip_source
from fp4gemm.backends.gfx950.routes import GFX950, PER_TOKEN
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice, Route
from fp4gemm.problem import Problem
from fp4gemm.routing.router import Decision, decide
from fp4gemm.routing.table.files import active_rows, overlay_path
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.leaderboard.boards import BOARD_GPU, Board
from fp4gemm.tools.leaderboard.folding import fold_preprocessor
from fp4gemm.tools.leaderboard.joiner import join_modules, names_defined
from fp4gemm.tools.leaderboard.rules import check_rules

_MAIN = "fp4gemm.tools.leaderboard.standalone"
# Each has a module of the same name in stand_ins/, whose definitions take the place of its own.
_REPLACED_MODULES = (
    "fp4gemm.activation",
    "fp4gemm.backends.gfx950.kernels.hip_runtime",
    "fp4gemm.backends.gfx950.kernels.hip_source",
    "fp4gemm.format.rounding",
    "fp4gemm.format.tensor",
    "fp4gemm.problem",
    "fp4gemm.target",
)
_STAND_INS = Path(__file__).with_name("stand_ins")
# What holds for every call of a board. Branches that these decide are left out of its file.
_FACTS = {
    ".activation_bits": 4,
    ".bits": 4,
    ".bands": 1,
    ".quantizes": True,
    ".changes_values": True,
    ".rotation": None,
    ".rotates": False,
    ".shuffled_weights": True,
}
_FACTS_OF_OP: dict[str, dict[str, object]] = {
    "linear": {".pair_distance": 0},
    "moe": {".formula": "SwiGLU", "padded": False},
}
_FACTS_WITHOUT_PER_TOKEN = {".slices": 1, ".gathered": False}
_HIP_MACROS = {"__AMDGCN__": True, "__gfx950__": True, "ROTATES": False}
# For each op: the sizes that key a row, and a route that takes any shape without aiter.
_ROW_KEYS = {"linear": "(M, N, K)", "moe": "(tokens, intermediate size, hidden size, experts, top-k)"}
_DEFAULT_ROUTES = {"linear": "direct", "moe": "two_stage"}
_FILE = '''\
#!POPCORN leaderboard {board.name}
#!POPCORN gpu {gpu}
"""An entry for {board.name}, written by `fp4gemm submission build {board.key}`.

First come the rows, then the kernels, then what launches them, down to `custom_kernel`. Edit any of it, and
run `fp4gemm submission check` on the result. It holds only the routes that its rows name: for another, name
it in a route table and build again.
"""

{script}'''


def build_submission(board: Board) -> str:
    decisions, entry = board_decisions(board), f"{board.key}_kernel"
    default = decide(board.benchmarks[-1], named_target("gfx950"), (), _DEFAULT_ROUTES[board.op])
    taken = {decision.route for decision in (*decisions.values(), default)}
    routes = [route for route in GFX950.routes if route in taken]
    aiter_routes = tuple(r.name for r in routes if any(need.name == "aiter" for need in r.needs))
    unused = {} if PER_TOKEN in routes else _FACTS_WITHOUT_PER_TOKEN
    script = join_modules(
        Path(__file__).parents[2],
        _MAIN,
        entry,
        _stand_ins(board) | {_MAIN: _routes_source(routes, aiter_routes)},
        facts={**_FACTS, **_FACTS_OF_OP[board.op], **unused, "AITER_ROUTES": aiter_routes},
        preamble=_rows_source(board, decisions, default.choice),
        leading=[_is_triton_kernel, lambda node: names_defined(node) == ["HIP_SOURCE"]],
    )
    script = script.replace(f"\ndef {entry}(", "\ndef custom_kernel(")
    source = _FILE.format(board=board, gpu=BOARD_GPU, script=script)
    check_rules(source, f"{board.key}.py", kernelguard=False)
    return source


def board_decisions(board: Board) -> dict[Problem, Decision]:
    """What the library picks on gfx950 for each of the board's shapes, overlay included."""
    rows, target = active_rows(overlay_path()), named_target("gfx950")
    return {problem: decide(problem, target, rows) for problem in (*board.benchmarks, *board.tests)}


def unused_overlay_rows(board: Board) -> list[Row]:
    """The overlay's gfx950 rows for this op that none of the board's shapes takes."""
    used = [decision.row for decision in board_decisions(board).values()]
    rows = active_rows(overlay_path())
    own = rows[: len(rows) - len(active_rows(None))]
    return [row for row in own if (row.arch, row.op) == ("gfx950", board.op) and row not in used]


def _is_triton_kernel(node: ast.stmt) -> bool:
    return any(re.match(r"\w+\.jit\b", ast.unparse(each)) for each in getattr(node, "decorator_list", ()))


def _rows_source(board: Board, decisions: Mapping[Problem, Decision], default: Choice) -> str:
    lines = [
        f"# {_ROW_KEYS[board.op]}: (route, config), with every option of the route.",
        "ROWS = {",
    ]
    for kind, problems in ("benchmark", board.benchmarks), ("test", board.tests):
        lines.append(f"    # The {kind} shapes.")
        for problem in problems:
            lines.append(
                _row_source(f"    {tuple(sizes_of(problem).values())}: ", decisions[problem].choice) + ","
            )
    lines += ["}", "# For any other shape, and for a row that needs aiter where there is none."]
    return "\n".join([*lines, _row_source("DEFAULT_ROW = ", default)])


def _row_source(lead: str, choice: Choice) -> str:
    options = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in choice.config.items())
    opening = f'{lead}("{choice.route}", dict('
    return textwrap.fill(f"{options}))", 109, initial_indent=opening, subsequent_indent=" " * 8)


def _routes_source(routes: list[Route], aiter_routes: tuple[str, ...]) -> str:
    """Each route's `build` only imports its real builder late, so the file names that one."""
    imports, entries = [], []
    for route in routes:
        nodes = ast.walk(ast.parse(inspect.getsource(route.build)))
        [late] = (node for node in nodes if isinstance(node, ast.ImportFrom))
        imports.append(f"{ast.unparse(late)}\n")
        entries.append(f'    "{route.name}": {late.names[0].name},\n')
    return (
        f"{''.join(imports)}BUILDERS = {{\n{''.join(entries)}}}\nAITER_ROUTES = {json.dumps(aiter_routes)}\n"
    )


def _stand_ins(board: Board) -> dict[str, str]:
    """For each module that has a stand-in, its source, with this board's values filled in."""
    values = {
        "Problem": type(board.tests[0]).__name__,
        "HIP_SOURCE": _text_literal(fold_preprocessor(read_hip_source(), _HIP_MACROS)),
    }
    sources = {module: _STAND_INS / f"{module.rpartition('.')[2]}.py" for module in _REPLACED_MODULES}
    return {
        module: _with_values(path.read_text(encoding="utf-8"), values) for module, path in sources.items()
    }


def _with_values(source: str, values: Mapping[str, str]) -> str:
    """The source, with these top-level constants given other values."""
    lines = source.split("\n")
    for node in reversed(ast.parse(source).body):
        for name in values.keys() & names_defined(node):
            lines[node.lineno - 1 : node.end_lineno] = [f"{name} = {values[name]}"]
    return "\n".join(lines)


def _text_literal(text: str) -> str:
    """A literal that keeps the text's lines as they are."""
    return '"""\\\n' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"').rstrip("\n") + '\n"""'
