"""Joins the top-level definitions that one name reaches into a single script, comments included.

It reads sources and imports nothing. The package's modules must import each other as
`from package.module import name`, and a name may mean only one thing among the definitions that are kept.
"""

import ast
import re
import symtable
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fp4gemm.tools.leaderboard.folding import Facts, fold_python


class JoinError(ValueError):
    """The sources are written in a way that one file cannot hold."""


class _Statement(NamedTuple):
    position: int
    text: str  # with the comments above it
    node: ast.stmt


class _Import(NamedTuple):
    source: str  # what follows `from`; empty in a plain import
    clause: str  # what follows `import`

    @property
    def package(self) -> str:
        return (self.source or self.clause).split()[0].split(".")[0]


_Binding = _Statement | _Import


class _Module:
    """What binds each top-level name. A stand-in's names, docstring and side effects replace the source's."""

    def __init__(self, name: str, source: str, stand_in: str) -> None:
        self.name, self.summary = name, ""
        self.bindings: dict[str, list[_Binding]] = {}
        self._read(source, 0)
        if stand_in:
            self._read(stand_in, -len(stand_in))

    def _read(self, source: str, offset: int) -> None:
        tree, lines, start = ast.parse(source), source.split("\n"), 0
        self.summary = ast.get_docstring(tree) or self.summary
        self.side_effects: list[_Statement] = []
        bindings: dict[str, list[_Binding]] = {}
        for node in tree.body:
            # A stand-in's definition takes the place of the one that it replaces. Any other goes first.
            replaced = (old for name in names_defined(node) for old in self.bindings.get(name, ()))
            position = next((old.position for old in replaced if isinstance(old, _Statement)), offset + start)
            statement = _Statement(position, "\n".join(lines[start : node.end_lineno]).lstrip(), node)
            start = node.end_lineno or 0
            bound: list[tuple[str, _Binding]] = [*_imports_of(node)]
            bound += [(name, statement) for name in names_defined(node)]
            for name, binding in bound:
                # A stand-in imports from the module that it joins.
                if not (isinstance(binding, _Import) and binding.source == self.name):
                    bindings.setdefault(name, []).append(binding)
            if not bound and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                self.side_effects.append(statement)
        self.bindings |= bindings


class _Joiner:
    def __init__(self, package: Path, stand_ins: Mapping[str, str], facts: Facts) -> None:
        self.package, self.stand_ins, self.facts = package, stand_ins, facts
        self.modules: dict[str, _Module] = {}
        self.needs: dict[str, set[str]] = defaultdict(set)
        self.kept: dict[str, set[_Statement]] = defaultdict(set)
        self.reads: dict[_Statement, set[str]] = {}
        self.imports: set[_Import] = set()
        self.origins: dict[str, str] = {}

    def path_of(self, module: str) -> Path:
        path = self.package.parent.joinpath(*module.split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def is_own(self, imported: _Import) -> bool:
        return imported.package in ("", self.package.name)

    def bindings_of(self, module: str, name: str) -> list[_Binding]:
        if module not in self.modules:
            source = fold_python(self.path_of(module).read_text(encoding="utf-8"), self.facts)
            self.modules[module] = _Module(module, source, self.stand_ins.get(module, ""))
            for statement in self.modules[module].side_effects:
                self.keep(module, statement)
        return self.modules[module].bindings.get(name, [])

    def reach(self, module: str, name: str) -> None:
        """Keeps whatever gives `name` its meaning in that module."""
        if not (bindings := self.bindings_of(module, name)):
            self.claim(name, "Python's builtins")
        for binding in bindings:
            if isinstance(binding, _Statement):
                self.keep(module, binding)
            elif not self.is_own(binding):
                self.claim(name, binding.source or binding.package)
                self.imports.add(binding)
            else:
                self.follow(module, name, binding)

    def follow(self, module: str, name: str, imported: _Import) -> None:
        if not (imported.package and imported.source and self.bindings_of(imported.source, imported.clause)):
            raise JoinError(f"{module} must import {name} by that name, from the module that defines it")
        self.needs[module].add(imported.source)
        self.reach(imported.source, name)

    def keep(self, module: str, statement: _Statement) -> None:
        if statement in self.kept[module]:
            return
        self.kept[module].add(statement)
        for node in ast.walk(statement.node):
            for name, imported in _imports_of(node):
                if self.is_own(imported):
                    self.follow(module, name, imported)
        for name in names_defined(statement.node):
            self.claim(name, module)
        # Inside a function, the names that a statement reads but does not bind are exactly its globals.
        scope = symtable.symtable("def _():\n" + textwrap.indent(statement.text, " "), module, "exec")
        self.reads[statement] = set(_global_names(scope.get_children()[0]))
        for name in sorted(self.reads[statement]):
            self.reach(module, name)

    def claim(self, name: str, origin: str) -> None:
        if self.origins.setdefault(name, origin) != origin:
            raise JoinError(f"{name} comes from both {self.origins[name]} and {origin}; rename one")

    def in_import_order(self, module: str, seen: set[str]) -> Iterator[str]:
        if module not in seen:
            seen.add(module)
            for needed in sorted(self.needs[module]):
                yield from self.in_import_order(needed, seen)
            yield module

    def closure(self, statements: set[_Statement]) -> set[_Statement]:
        """Those statements, and all that they read."""
        while True:
            names = {name for statement in statements for name in self.reads[statement]}
            more = {each for each in self.reads if names.intersection(names_defined(each.node))}
            if more <= statements:
                return statements
            statements = statements | more

    def heading(self, module: str) -> str:
        title = _rule(self.path_of(module).relative_to(self.package.parent).as_posix())
        return "\n".join(
            [title, *(f"# {line}".rstrip() for line in self.modules[module].summary.splitlines())]
        )

    def text(self, statements: Sequence[_Statement]) -> str:
        # What a function imports late is in this file already.
        late_import = re.compile(rf"^ +from {self.package.name}\.\S+ import (\([^)]*\)|.*)\n+", re.MULTILINE)
        text, after_block = "", True
        for statement in statements:
            block = isinstance(statement.node, ast.FunctionDef | ast.ClassDef)
            text += ("\n\n\n" if block or after_block else "\n") + late_import.sub("", statement.text)
            after_block = block
        return text.lstrip("\n")


def join_modules(
    package: Path,
    module: str,
    name: str,
    stand_ins: Mapping[str, str],
    *,
    facts: Facts,
    preamble: str,
    leading: Sequence[Callable[[ast.stmt], bool]],
) -> str:
    """A script that defines `name` as `module` does. `stand_ins` gives source that rebinds modules' names.

    The `preamble` follows the imports, and replaces `module`'s definitions of its names. Next come the
    definitions that each of `leading` picks, with all that they read, under their modules' headings.
    """
    joiner = _Joiner(package, stand_ins, facts)
    joiner.reach(module, name)
    given = {name for node in ast.parse(preamble).body for name in names_defined(node)}
    placed = {each for each in joiner.kept[module] if not given.isdisjoint(names_defined(each.node))}
    modules = {
        each: sorted(joiner.kept[each], key=lambda statement: statement.position)
        for each in joiner.in_import_order(module, set())
    }
    parts = [_import_block(joiner.imports), preamble]
    for picks in leading:
        picked = joiner.closure({each for each in joiner.reads if picks(each.node)}) - placed
        for each, statements in modules.items():
            if text := joiner.text([statement for statement in statements if statement in picked]):
                parts.append(f"{joiner.heading(each)}\n\n{text}")
        placed |= picked
    rest = [
        statement for statements in modules.values() for statement in statements if statement not in placed
    ]
    parts.append(f"{_rule('Host code')}\n\n" * bool(leading) + joiner.text(rest))
    return "\n\n\n".join(filter(None, parts)) + "\n"


def _rule(title: str) -> str:
    return f"# {title} ".ljust(110, "-")


def _imports_of(node: ast.AST) -> Iterator[tuple[str, _Import]]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        source = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            yield alias.asname or alias.name.split(".")[0], _Import(source, ast.unparse(alias))


def names_defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for child in scope.get_children():
        yield from _global_names(child)


def _import_block(imports: set[_Import]) -> str:
    groups = []
    for standard in (True, False):
        group = sorted(each for each in imports if (each.package in sys.stdlib_module_names) == standard)
        lines = [f"import {each.clause}" for each in group if not each.source]
        for source in dict.fromkeys(each.source for each in group if each.source):
            lines.append(f"from {source} import {', '.join(e.clause for e in group if e.source == source)}")
        groups.append("\n".join(lines))
    return "\n\n".join(groups).strip()
