"""From instructions to the lines of source that a user can edit."""

import ast
import functools
import linecache
import sys
from pathlib import Path, PurePath
from typing import NamedTuple

import fp4gemm
from fp4gemm.sim.code_object import Kernel
from fp4gemm.sim.source_lines import Frame, source_frames
from fp4gemm.sim.toolchain import HIP_SOURCE_NAME

SUBMISSION_NAME = "submission.py"


class Place(NamedTuple):
    file: str
    line: int
    text: str
    callers: tuple[str, ...] = ()  # as file:line, innermost first

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def places_of(kernel: Kernel, submission: str = SUBMISSION_NAME) -> list[Place | None]:
    """For each instruction, its innermost line outside Triton's own library. `submission` names that file.

    A wait is put where its result is used, so an instruction with no line takes that of the next.
    """
    places: list[Place | None] = []
    following = None
    for frames in reversed(source_frames(kernel)):
        if own := [_place(each, kernel, submission) for each in frames if not _is_tritons(each.file)]:
            following = own[0]._replace(callers=tuple(map(str, own[1:])))
        places.append(following)
    return places[::-1]


def _is_tritons(file: str) -> bool:
    return any(f"/triton/{part}/" in file for part in ("language", "experimental"))


def _place(frame: Frame, kernel: Kernel, submission: str) -> Place:
    """Triton's cache keeps the path under which a kernel was first compiled, which may since have gone."""
    path = Path(frame.file)
    if path.name == HIP_SOURCE_NAME:
        return Place(path.name, frame.line, kernel.hip_source.split("\n")[frame.line - 1].strip())
    name = path.name
    if name == SUBMISSION_NAME and "submission" in sys.modules:
        name, path = submission, Path(str(sys.modules["submission"].__file__))
    elif "/fp4gemm/" in frame.file:
        path = Path(fp4gemm.__file__).parent / PurePath(frame.file.rpartition("/fp4gemm/")[2])
    lines = _statements(path).get(frame.line, range(frame.line, frame.line + 1))
    return Place(name, lines.start, " ".join(linecache.getline(str(path), at).strip() for at in lines))


@functools.cache
def _statements(path: Path) -> dict[int, range]:
    """For each line of a simple statement, all its lines. Triton gives a call that of its last argument."""
    tree = ast.parse("".join(linecache.getlines(str(path))) if path.suffix == ".py" else "")
    simple = (node for node in ast.walk(tree) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    spans = (range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in simple)
    return {line: span for span in spans for line in span}
