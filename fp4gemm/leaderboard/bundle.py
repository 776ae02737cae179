"""Builds the one file that the server takes, from the library's sources, hip/ and the gfx950 rows."""

from collections.abc import Sequence
from pathlib import Path

from fp4gemm.kernels.hip_source import read_hip_source
from fp4gemm.leaderboard.boards import BOARD_GPU, Board
from fp4gemm.leaderboard.joiner import join_modules
from fp4gemm.leaderboard.rules import check_rules
from fp4gemm.routing.router import routes_for
from fp4gemm.routing.table import Row
from fp4gemm.routing.table_files import active_rows, overlay_path

_OPENING = '''\
#!POPCORN leaderboard {board.name}
#!POPCORN gpu {gpu}
"""An entry for {board.name}, written by `fp4gemm submission build {board.key}`.

Each section is the part of one fp4gemm module that this board needs. Start reading at `custom_kernel`, at
the end. To change a kernel or a row, change it in the library and build again.
"""

'''


def build_submission(board: Board) -> str:
    stand_ins = {f"fp4gemm.{module}": source for module, source in _stand_ins(board).items()}
    script = join_modules(
        Path(__file__).parents[1], "fp4gemm.leaderboard.entries", "custom_kernel", stand_ins
    )
    source = _OPENING.format(board=board, gpu=BOARD_GPU) + script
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
    """What a submission has in place of the names that read files, load lazily or list every backend."""
    op, rows = board.op.upper(), board_rows(board)
    aiter_routes = {route.name for route in routes_for(board.op, "gfx950") if route.backend == "aiter"}
    with_aiter = any(row.route in aiter_routes for row in rows)
    backends = ["gfx950", "portable", "aiter"] if with_aiter else ["gfx950", "portable"]
    builders = ", ".join(f'"{backend}": {backend.upper()}_{op}_BUILDERS' for backend in backends)
    aiter_missing = "_try_importing_aiter()" if with_aiter else '"no row of this file needs it"'
    return {
        "leaderboard.entries": f"""
def custom_kernel(data: BoardInput) -> torch.Tensor:
    return {board.key}_entry(data)
""",
        "format.catalog": """
LAYOUTS: dict[str, Layout] = {"plain": PlainLayout(), "aiter": AiterLayout()}
PREPARED_LAYOUTS = {"gfx950": "aiter"}
""",
        "routing.registry": f"""
from fp4gemm.routing.gfx950 import GFX950_{op}_ROUTES, PORTABLE_{op}_ROUTES

def route_sets(arch: str) -> tuple[RouteSet, ...]:
    return (GFX950_{op}_ROUTES if arch == "gfx950" else PORTABLE_{op}_ROUTES,)
""",
        "routing.table_files": f"""
# The first row that matches wins. Sizes are inclusive ranges.
BOARD_ROWS = {_rows_literal(rows)}

def active_rows(overlay: None) -> tuple[Row, ...]:
    return BOARD_ROWS
""",
        "ops.planning": """
from fp4gemm.leaderboard.standalone import build_launcher

def routing_state(device: torch.device) -> Any:
    return active_triton_driver() if device.type == "cpu" else None
""",
        "ops.backends": f"""
from fp4gemm.kernels.aiter_builders import AITER_{op}_BUILDERS
from fp4gemm.kernels.triton.builders import GFX950_{op}_BUILDERS, PORTABLE_{op}_BUILDERS

def builders_of(backend: str) -> Builders:
    return {{{builders}}}[backend]
""",
        "kernels.hip_source": f"""
def read_hip_source() -> str:
    return {_text_literal(read_hip_source())}
""",
        "kernels.aiter_bridge": f"""
def why_aiter_is_missing() -> str | None:
    return {aiter_missing}
""",
        "target": """
import triton

def active_triton_driver() -> Any:
    # Not `driver.active`, which raises where there is no GPU.
    return triton.runtime.driver._active
""",
    }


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
