"""Takes the branches that a board never runs out of source text, and leaves the rest as it was written."""

import ast
import contextlib
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# What is constant: "name" for a variable, and ".name" for that attribute of anything.
Facts = Mapping[str, Any]

_UNKNOWN: Any = object()
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_DIRECTIVE = re.compile(r"#\s*(if|ifdef|ifndef|elif|else|endif)\b *(.*?) *(//.*)?")


def fold_python(source: str, facts: Facts) -> str:
    """The source, with each `if` that the facts decide replaced by the branch that it takes."""
    while folded := next(_foldings(source.split("\n"), ast.parse(source), facts), None):
        source = "\n".join(folded)
    return source


def fold_preprocessor(source: str, macros: Mapping[str, bool]) -> str:
    """The same for C's `#if NAME` and `#ifdef NAME`. Other conditionals stay as they are."""
    kept = []
    # For each open conditional: whether its current branch is taken, or None if that is not known.
    taken: list[bool | None] = []
    for line in source.split("\n"):
        word, condition, _ = found.groups() if (found := _DIRECTIVE.fullmatch(line)) else ("", "", "")
        if word.startswith("if"):
            taken.append(None if word == "ifndef" else macros.get(condition))
        is_decided = bool(word) and taken[-1] is not None
        if not is_decided and False not in taken:
            kept.append(line)
        if is_decided and word == "elif":
            raise ValueError(f"`{line}` follows a condition that a board decides; nest it under an #else")
        if is_decided and word == "else":
            taken[-1] = not taken[-1]
        if word == "endif":
            taken.pop()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept))


def _value(node: ast.expr, facts: Facts) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return facts.get(name, _UNKNOWN)
        case ast.Attribute(attr=name):
            return facts.get(f".{name}", _UNKNOWN)
        case ast.Compare(_, [ast.In()], [values]) if _value(values, facts) == ():
            return False
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            sides = _value(left, facts), _value(right, facts)
            # `x is not None and x > 0` is sound, so a comparison may be one that is never made.
            with contextlib.suppress(TypeError):
                return _UNKNOWN if _UNKNOWN in sides else _COMPARISONS[type(comparison)](*sides)
    return _UNKNOWN


def _truth(node: ast.expr, facts: Facts) -> bool | None:
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return None if (truth := _truth(operand, facts)) is None else not truth
        case ast.BoolOp(kind, operands):
            truths, decisive = {_truth(operand, facts) for operand in operands}, isinstance(kind, ast.Or)
            return decisive if decisive in truths else None if None in truths else not decisive
    return None if (value := _value(node, facts)) is _UNKNOWN else bool(value)


def _foldings(lines: list[str], module: ast.Module, facts: Facts) -> Iterator[list[str]]:
    """The lines with one thing folded, for each thing that can be."""
    for function in ast.walk(module):
        if not isinstance(function, ast.FunctionDef):
            continue
        constants = _constant_locals(function, facts)
        known = {**facts, **{name: value for name, (value, _) in constants.items()}}
        for node in ast.walk(function):
            if isinstance(node, ast.IfExp) and (truth := _truth(node.test, known)) is not None:
                yield _with_expression(lines, node, node.body if truth else node.orelse)
            for block in getattr(node, "body", None), getattr(node, "orelse", None):
                for statement in block if isinstance(block, list) else ():
                    if isinstance(statement, ast.If) and (truth := _truth(statement.test, known)) is not None:
                        yield _with_branch(lines, statement, truth, block or [])
        read = {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        for name, (_, statement) in constants.items():
            if name not in read:
                yield _without(lines, statement, function.body)


def _constant_locals(function: ast.FunctionDef, facts: Facts) -> dict[str, tuple[Any, ast.stmt]]:
    """The names that the function binds once, outside any branch, to what the facts fix."""
    nodes = list(ast.walk(function))
    bound = Counter(n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load))
    bound.update(node.arg for node in nodes if isinstance(node, ast.arg))
    constants: dict[str, tuple[Any, ast.stmt]] = {}
    known = dict(facts)
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Name(name)], given) | ast.AnnAssign(ast.Name(name), _, ast.expr() as given):
                if bound[name] == 1 and (value := _value(given, known)) is not _UNKNOWN:
                    constants[name], known[name] = (value, statement), value
    return constants


def _with_expression(lines: list[str], old: ast.expr, new: ast.expr) -> list[str]:
    text = ast.get_source_segment("\n".join(lines), new) or ""
    # Columns count bytes.
    before = lines[old.lineno - 1].encode()[: old.col_offset].decode()
    after = lines[_end(old) - 1].encode()[old.end_col_offset :].decode()
    text = f"({text})" if "\n" in text or isinstance(new, ast.NamedExpr) else text
    return [*lines[: old.lineno - 1], before + text + after, *lines[_end(old) :]]


def _with_branch(lines: list[str], node: ast.If, truth: bool, block: list[ast.stmt]) -> list[str]:
    start, end, indent = node.lineno - 1, _end(node), " " * node.col_offset
    is_elif, taken = lines[start].lstrip().startswith("elif"), node.body if truth else node.orelse
    if not taken:
        return lines[:start] + lines[end:] if is_elif else _without(lines, node, block)
    kept = lines[_start(lines, taken[0]) : _end(taken[-1])]
    if taken[0].col_offset == node.col_offset:  # The next branch is an elif.
        kept = lines[taken[0].lineno - 1 : end]
        kept[0] = kept[0] if is_elif else kept[0].replace("elif", "if", 1)
    elif is_elif:
        kept = [f"{indent}else:", *kept]
    else:
        kept = [line.removeprefix(" " * (taken[0].col_offset - node.col_offset)) for line in kept]
        end = _end(block[-1]) if isinstance(taken[-1], ast.Return | ast.Raise) else end
    return lines[:start] + kept + lines[end:]


def _without(lines: list[str], statement: ast.stmt, block: list[ast.stmt]) -> list[str]:
    filler = [" " * statement.col_offset + "pass"] * (len(block) == 1)
    return lines[: _start(lines, statement)] + filler + lines[_end(statement) :]


def _start(lines: list[str], statement: ast.stmt) -> int:
    """The index of a statement's first line, counting its decorators and the comments above it."""
    start = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return start


def _end(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno
