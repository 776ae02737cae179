"""Builds the one file that the server takes, from the library's sources, hip/ and the gfx950 rows."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp4gemm.backends.gfx950.kernels.hip_source import read_hip_source
from fp4gemm.backends.gfx950.routes import GFX950
from fp4gemm.leaderboard.boards import BOARD_GPU, Board
from fp4gemm.leaderboard.joiner import join_modules, names_defined
from fp4gemm.leaderboard.rules import check_rules
from fp4gemm.routing.table.files import active_rows, overlay_path
from fp4gemm.routing.table.row import Row

# Each has a module of the same name in stand_ins/, whose definitions take the place of its own.
_REPLACED_MODULES = (
    "fp4gemm.backends.gfx950.aiter.bridge",
    "fp4gemm.backends.gfx950.kernels.hip_runtime",
    "fp4gemm.backends.gfx950.kernels.hip_source",
    "fp4gemm.backends.registry",
    "fp4gemm.ops.planning",
    "fp4gemm.target",
)
_STAND_INS = Path(__file__).with_name("stand_ins")
_FILE = '''\
#!POPCORN leaderboard {board.name}
#!POPCORN gpu {gpu}
"""An entry for {board.name}, written by `fp4gemm submission build {board.key}`.

Each section is the part of one fp4gemm module that this board needs. Start reading at `custom_kernel`, at
the end. To change a kernel or a row, change it in the library and build again.
"""

{script}

def custom_kernel(data: BoardInput) -> torch.Tensor:
    return {entry}(data)
'''


def build_submission(board: Board) -> str:
    package, entry = Path(__file__).parents[1], f"{board.key}_entry"
    script = join_modules(package, "fp4gemm.leaderboard.entries", entry, _stand_ins(board))
    source = _FILE.format(board=board, gpu=BOARD_GPU, script=script, entry=entry)
    check_rules(source, f"{board.key}.py", kernelguard=False)
    return source


def board_rows(board: Board) -> list[Row]:
    """The gfx950 rows that the board's calls can match, the overlay's first."""
    return [
        row
        for row in active_rows(overlay_path())
        if (row.arch, row.op, row.precision) == ("gfx950", board.op, "a4w4") and row.layout in (None, "aiter")
    ]


def _stand_ins(board: Board) -> dict[str, str]:
    """For each module that has a stand-in, its source, with this board's values filled in."""
    rows = board_rows(board)
    # aiter's launchers go in only if a row names their route.
    named = {row.route for row in rows}
    routes = [r.name for r in GFX950.routes if r.op == board.op and (r.name in named or not r.needs)]
    backend = f"""Backend(
    routes=({", ".join(routes).upper()},),
    rules={{"{board.op}": {board.op}_rule}},
    compute_units=GFX950_COMPUTE_UNITS,
)"""
    values = {
        "BOARD_ROWS": _rows_literal(rows),
        "BOARD_BACKEND": backend,
        "HIP_SOURCE": _text_literal(read_hip_source()),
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


def _rows_literal(rows: Sequence[Row]) -> str:
    """Rows are known by number: a table's path would make the bytes depend on where it lies."""
    calls = [
        f"""
    Row(
        'gfx950', {row.op!r}, {row.sizes!r}, {row.route!r},
        {dict(row.config)!r},
        source={row.source!r}, origin='row {number} of BOARD_ROWS',
    ),"""
        for number, row in enumerate(rows, 1)
    ]
    return f"({''.join(calls)}\n)"


def _text_literal(text: str) -> str:
    """A literal that keeps the text's lines as they are."""
    return '"""\\\n' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"').rstrip("\n") + '\n"""'
