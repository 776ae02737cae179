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
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple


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


class _Module:
    """What binds each top-level name. A stand-in's names, docstring and side effects replace the source's."""

    def __init__(self, name: str, source: str, stand_in: str) -> None:
        self.name = name
        self.bindings = self._read(source, 0)
        if stand_in:
            self.bindings |= self._read(stand_in, len(source))

    def _read(self, source: str, offset: int) -> dict[str, list[_Statement | _Import]]:
        self.summary = ast.get_docstring(ast.parse(source)) or ""
        self.side_effects: list[_Statement] = []
        bindings: dict[str, list[_Statement | _Import]] = {}
        lines, start = source.split("\n"), 0
        for node in ast.parse(source).body:
            statement = _Statement(offset + start, "\n".join(lines[start : node.end_lineno]).lstrip(), node)
            start = node.end_lineno or 0
            bound: list[tuple[str, _Statement | _Import]] = [*_imports_of(node)]
            bound += [(name, statement) for name in names_defined(node)]
            for name, binding in bound:
                # A stand-in imports from the module that it joins.
                if not (isinstance(binding, _Import) and binding.source == self.name):
                    bindings.setdefault(name, []).append(binding)
            if not bound and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                self.side_effects.append(statement)
        return bindings


class _Joiner:
    def __init__(self, package: Path, stand_ins: Mapping[str, str]) -> None:
        self.package, self.stand_ins = package, stand_ins
        self.modules: dict[str, _Module] = {}
        self.needs: dict[str, set[str]] = defaultdict(set)
        self.kept: dict[str, set[_Statement]] = defaultdict(set)
        self.imports: set[_Import] = set()
        self.origins: dict[str, str] = {}

    def path_of(self, module: str) -> Path:
        path = self.package.parent.joinpath(*module.split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def is_own(self, imported: _Import) -> bool:
        return imported.package in ("", self.package.name)

    def bindings_of(self, module: str, name: str) -> list[_Statement | _Import]:
        if module not in self.modules:
            source = self.path_of(module).read_text(encoding="utf-8")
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
        for name in sorted(set(_global_names(scope.get_children()[0]))):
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

    def section(self, module: str) -> str:
        title = f"{self.path_of(module).relative_to(self.package.parent).as_posix()} ".ljust(108, "-")
        text = "\n".join(f"# {line}".rstrip() for line in [title, *self.modules[module].summary.splitlines()])
        # What a function imports late is in this file already.
        late_import = re.compile(rf"^ +from {self.package.name}\.\S+ import (\([^)]*\)|.*)\n+", re.MULTILINE)
        after_block = True
        for statement in sorted(self.kept[module]):
            block = isinstance(statement.node, ast.FunctionDef | ast.ClassDef)
            text += ("\n\n\n" if block or after_block else "\n") + late_import.sub("", statement.text)
            after_block = block
        return text


def join_modules(package: Path, module: str, name: str, stand_ins: Mapping[str, str]) -> str:
    """A script that defines `name` as `module` does. `stand_ins` gives source that rebinds modules' names."""
    joiner = _Joiner(package, stand_ins)
    joiner.reach(module, name)
    sections = [joiner.section(each) for each in joiner.in_import_order(module, set()) if joiner.kept[each]]
    return "\n\n\n".join([_import_block(joiner.imports), *sections]).lstrip() + "\n"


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
