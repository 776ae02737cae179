"""What the server asks of a file before it runs it."""

import ast
import importlib.util
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from fp4gemm.tools.leaderboard.boards import BOARD_GPU, BOARDS, Board

MOST_BYTES = 1_000_000
BANNED_WORD = "stream"


class RulesBroken(ValueError):
    """The server would refuse the file. `args` holds each reason."""

    def __str__(self) -> str:
        return "\n".join(self.args)


def read_submission(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise RulesBroken(f"size: the server takes at most {MOST_BYTES:,} bytes, and this file has more")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise RulesBroken(f"encoding: the server takes only UTF-8, and this file is not ({error})") from None


def check_rules(source: str, name: str, board: Board | None = None, *, kernelguard: bool = True) -> Board:
    """The board that the file enters. Naming one stands in for the header, as it does on the server."""
    reasons = [] if name.endswith(".py") else [f"name: the server runs only a .py file, and this is {name}"]
    try:
        board = entered_board(source, board)
    except RulesBroken as broken:
        reasons += broken.args
    reasons += banned_word_uses(source)
    if kernelguard:
        reasons += _kernelguard_objections(source)
    if reasons or board is None:
        raise RulesBroken(*reasons)
    return board


def banned_word_uses(source: str) -> Iterator[str]:
    uses = [
        (number, line) for number, line in enumerate(source.split("\n"), 1) if BANNED_WORD in line.lower()
    ]
    for number, line in uses[:5]:
        yield f"banned word: the server refuses {BANNED_WORD!r} anywhere; line {number}: {line.strip()[:80]}"
    if len(uses) > 5:
        yield f"banned word: and on {len(uses) - 5} more lines"


def imports_fp4gemm(source: str) -> bool:
    nodes = list(ast.walk(ast.parse(source.encode())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return any(module.split(".")[0] == "fp4gemm" for module in modules)


def entered_board(source: str, named: Board | None) -> Board:
    header = _read_header(source)
    if header.get("gpu", [BOARD_GPU]) != [BOARD_GPU]:
        raise RulesBroken(f"header: gpu is {' '.join(header['gpu'])}; these boards have only {BOARD_GPU}")
    if "leaderboard" not in header:
        if named:
            return named
        mark = " (a byte order mark hides it; save the file without one)" if source[:1] == "\ufeff" else ""
        raise RulesBroken(
            f"header: no `#!POPCORN leaderboard NAME` in the comments that open the file{mark}. "
            "Add it, or pass --board gemm or --board moe"
        )
    allowed = {board.name: board for board in ([named] if named else BOARDS.values())}
    if (name := header["leaderboard"][0]) not in allowed:
        raise RulesBroken(f"header: leaderboard is {name}; it must be {' or '.join(allowed)}")
    return allowed[name]


def _read_header(source: str) -> dict[str, list[str]]:
    """The server reads directives up to the first line that is not a comment, be it only blank."""
    header: dict[str, list[str]] = {}
    for line in itertools.takewhile(lambda line: line.startswith("#"), source.splitlines()):
        marker, *words = line.split()
        if marker != "#!POPCORN":
            continue
        if len(words) < 2 or words[0].lower() not in ("leaderboard", "gpu", "gpus"):
            raise RulesBroken(f"header: `{line}` must give `leaderboard NAME` or `gpu NAME`")
        if (key := words[0].lower().removesuffix("s")) in header:
            raise RulesBroken(f"header: {key} is given twice")
        header[key] = words[1:]
    return header


def _kernelguard_objections(source: str) -> list[str]:
    if importlib.util.find_spec("kernelguard") is None:
        raise ModuleNotFoundError(
            "kernelguard, the server's pre-check, is not installed; "
            "run `pip install kernelguard`, or pass --no-kernelguard"
        )
    command = [sys.executable, "-P", "-X", "utf8", "-m", "kernelguard", "--api-mode"]
    output = subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, check=True).stdout
    verdict = json.loads(output.splitlines()[-1])
    if not verdict["should_filter"]:
        return []
    return [f"kernelguard: {match['pattern']}: {match['evidence']}" for match in verdict["matched_patterns"]]
