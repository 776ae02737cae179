"""A route table's text, read into rows. Reading is strict, and each fault is named with its file and line."""

import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import yaml

from fp4gemm.backends.registry import NATIVE_BACKENDS
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import LAYOUTS
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import Problem
from fp4gemm.routing.table.row import Row

# Version 2 added `machines`. A table that has none can stay at 1, which every release reads.
VERSIONS = (1, 2)
MACHINE_KEYS = ("gpu", "versions")
MOST_FAULTS = 50
# Of a table's keys and values, with every alias written out.
MOST_CHARACTERS = 4_000_000
SIZE_NAMES = {"linear": ("m", "n", "k"), "moe": ("m", "n", "k", "experts", "top_k")}
SOURCES = ("measured", "published", "estimated")
BOM = "\ufeff"
LARGEST_ROW_SIZE = 2**31 - 1
_WORDS = {"precision": tuple(PRECISIONS), "layout": tuple(LAYOUTS), "source": SOURCES}
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DEEPEST = 20
_LONGEST_CAUSE = 400
_MEASUREMENT_KEYS = ("us", *MACHINE_KEYS)
_ARCHITECTURE = re.compile(r"cpu|gfx(908|90a|942|950|1[0-9]{3})|sm_(7[05]|8[0679]|90|1[0-9]{2})")
_NULL, _BOOL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "merge"))
_Item = TypeVar("_Item")


class TableError(ValueError):
    """Everything found wrong with a table, as "file:line: cause", one to a line."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        more = ["and more faults, which are not listed"] * (len(self.faults) > MOST_FAULTS)
        return "\n".join(self.faults[:MOST_FAULTS] + more)


def clipped(cause: object) -> str:
    """A message without its middle, if it quotes something very long."""
    text, half = str(cause), _LONGEST_CAUSE // 2
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} ... {text[-half:]}"


def sizes_of(problem: Problem) -> dict[str, int]:
    return {name: getattr(problem, name) for name in SIZE_NAMES[problem.op]}


def label(problem: Problem) -> str:
    """The shape as it is typed."""
    return "x".join(map(str, sizes_of(problem).values()))


def unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), known, 1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(known) or 'none'}"
    return f"unknown {kind} {name!r}; {hint}"


def check_architecture(arch: str) -> None:
    if not _ARCHITECTURE.fullmatch(arch):
        raise ValueError(unknown_name("architecture", arch, [*NATIVE_BACKENDS, "cpu"]))


def compose_table(content: bytes, name: str) -> tuple[yaml.Node, str, str]:
    """A table's YAML nodes, the text that their marks index, and its encoding. The text has no BOM."""
    try:
        reader = yaml.reader.Reader(content)
        text = reader.prefix(len(content)).removeprefix(BOM).removesuffix("\0")
        # YAML forbids tabs, which editors put in, and no-break spaces, which come with pasting.
        # One space for each moves no mark.
        spaced = re.sub("[\t\xa0]", " ", text)
        _check_extent(spaced)
        root = yaml.compose(spaced, _FAST_LOADER)
    except yaml.MarkedYAMLError as error:
        line, opened = error.problem_mark.line if error.problem_mark else 0, error.context_mark
        cause = f"{error.problem} ({error.context}, from line {opened.line + 1})" if opened else error.problem
        if re.match(r" *\t", "".join(text.splitlines()[line : line + 1])):
            cause = f"{cause}; this line is indented with a tab, so indent it as the lines above it are"
        raise TableError([f"{name}:{line + 1}: {clipped(cause)}"]) from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n")
        raise TableError([f"{name}:{line + 1}: this is not UTF-8 text ({error.reason})"]) from None
    if root is None:
        raise TableError([f"{name}:1: the file is empty; a table starts with 'version: 1'"])
    return root, text, str(reader.encoding)


def _check_extent(text: str) -> None:
    """libyaml composes by recursion with no limit of its own, and aliases multiply what there is to read."""
    characters = 0
    anchored: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    event: Any
    for event in yaml.parse(text, _FAST_LOADER):
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 2  # and its separator
            characters += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            characters += anchored.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = MOST_CHARACTERS  # An alias of it from inside has no end.
            unclosed.append((event.anchor, characters))
            characters += 2
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            anchored[anchor] = characters - start
        if len(unclosed) > _DEEPEST:
            raise yaml.MarkedYAMLError(
                problem="exceeded a table's nesting depth", problem_mark=event.start_mark
            )
        if characters > MOST_CHARACTERS:
            limit = (
                f"with its aliases written out, a route table may hold at most {MOST_CHARACTERS:,} characters"
            )
            raise yaml.MarkedYAMLError(problem=limit, problem_mark=event.start_mark)


class TableReader:
    """Walks a table's YAML. `rows` holds each sound row with its node, and `faults` says what else it met."""

    def __init__(self, root: yaml.Node, name: str) -> None:
        self.name = name
        self.rows: list[tuple[Row, yaml.Node]] = []
        self.machines: dict[str, dict[str, str | float]] = {}
        self.faults: list[str] = []
        with self._noting_faults():
            sections = self._mapping(root, "a route table")
            self._check_version(root, sections.pop("version", None))
            if "machines" in sections:
                self._read_machines(sections.pop("machines")[1])
            for key, ops in self._until_enough_faults(sections.values()):
                with self._noting_faults():
                    self._read_architecture(key, ops)

    def _check_version(self, root: yaml.Node, entry: tuple[yaml.Node, yaml.Node] | None) -> None:
        if entry is None:
            self.faults += self._fault(root, "'version: 1' is missing").faults
        elif (version := self._scalar(entry[1], "version")) not in VERSIONS:
            raise self._fault(
                entry[1], f"version is {version!r}; this fp4gemm reads up to version {VERSIONS[-1]}"
            )

    def _read_machines(self, node: yaml.Node) -> None:
        for name, (_, machine) in self._mapping(node, "machines").items():
            values = self._values(machine, "a machine", MACHINE_KEYS)
            self.machines[name] = {key: self._measured(value, key) for key, value in values.items()}

    def _read_architecture(self, arch: yaml.Node, ops: yaml.Node) -> None:
        try:
            check_architecture(arch.value)
        except ValueError as error:
            raise self._fault(arch, str(error)) from None
        for op, (key, entries) in self._until_enough_faults(self._mapping(ops, arch.value).items()):
            with self._noting_faults():
                if op not in SIZE_NAMES:
                    raise self._fault(key, unknown_name("op", op, SIZE_NAMES))
                if entries.tag != _NULL and not isinstance(entries, yaml.SequenceNode):
                    raise self._fault(entries, f"{op} must be a list of rows, each starting with '- '")
                for entry in self._until_enough_faults(entries.value if entries.tag != _NULL else ()):
                    with self._noting_faults():
                        self.rows.append((self._read_row(arch.value, op, entry), entry))

    def _read_row(self, arch: str, op: str, node: yaml.Node) -> Row:
        required = (*SIZE_NAMES[op], "route")
        values = self._values(node, "a row", (*required, "config", *_WORDS, "machine", *_MEASUREMENT_KEYS))
        if missing := [name for name in required if name not in values]:
            raise self._fault(node, f"this {op} row lacks {', '.join(missing)}")
        words: dict[str, Any] = {name: self._word(values[name], name) for name in _WORDS if name in values}
        options = self._mapping(values["config"], "config") if "config" in values else {}
        return Row(
            arch,
            op,
            {name: self._size(values[name], name) for name in SIZE_NAMES[op]},
            str(self._scalar(values["route"], "route")),
            {name: self._scalar(value, name) for name, (_, value) in options.items()},
            origin=f"{self.name}:{node.start_mark.line + 1}",
            measurement=self._measurement(values),
            **words,
        )

    def _measurement(self, values: dict[str, yaml.Node]) -> dict[str, str | float]:
        own = {name: self._measured(values[name], name) for name in _MEASUREMENT_KEYS if name in values}
        if (node := values.get("machine")) is None:
            return own
        if own.keys() & MACHINE_KEYS:
            raise self._fault(node, "a row that names a machine takes its gpu and versions from `machines`")
        if (name := self._measured(node, "machine")) not in self.machines:
            raise self._fault(node, unknown_name("machine", str(name), self.machines))
        return own | self.machines[str(name)]

    def _values(self, node: yaml.Node, what: str, known: Collection[str]) -> dict[str, yaml.Node]:
        entries = self._mapping(node, what)
        for name, (key, _) in entries.items():
            if name not in known:
                spaceless = f"write a space after the colon in {name!r}"
                raise self._fault(key, spaceless if ":" in name else unknown_name("key", name, known))
        return {name: value for name, (_, value) in entries.items()}

    def _size(self, node: yaml.Node, name: str) -> tuple[int, int]:
        ends = [
            self._scalar(end, name)
            for end in (node.value if isinstance(node, yaml.SequenceNode) else [node] * 2)
        ]
        if len(ends) != 2 or not all(type(end) is int and 1 <= end <= LARGEST_ROW_SIZE for end in ends):
            shown = ends if isinstance(node, yaml.SequenceNode) else ends[0]
            allowed = f"a whole number from 1 to {LARGEST_ROW_SIZE}, or a range such as [1, 16]"
            raise self._fault(node, f"{name} is {shown!r}; it must be {allowed}")
        if ends[0] > ends[1]:
            raise self._fault(node, f"{name} is {ends}, so nothing can reach this row; put the low end first")
        return ends[0], ends[1]

    def _word(self, node: yaml.Node, name: str) -> str:
        word = str(self._scalar(node, name))
        if word not in _WORDS[name]:
            raise self._fault(node, unknown_name(name, word, _WORDS[name]))
        return word

    def _measured(self, node: yaml.Node, name: str) -> str | float:
        text = str(self._scalar(node, name))
        if name == "us" and not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
            raise self._fault(node, f"us is {text!r}; it must be a time in microseconds, such as 7.8")
        return float(text) if name == "us" else text

    def _scalar(self, node: yaml.Node, name: str) -> Any:
        if not isinstance(node, yaml.ScalarNode) or node.tag == _NULL:
            raise self._fault(node, f"{name} must be one number or word")
        if node.tag == _BOOL:
            return node.value.lower() in ("true", "yes", "on")
        # Always decimal: YAML 1.1 would read 016 as 14.
        is_number = re.fullmatch(r"-?[0-9]{1,30}(_[0-9]{3})*", node.value)
        return int(node.value) if is_number else node.value

    def _mapping(self, node: yaml.Node, what: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if node.tag == _NULL:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(node, f"{what} must be made of 'key: value' pairs")
        entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _MERGE:
                raise self._fault(key, f"a key of {what} must be a plain name ('<<' is not supported)")
            if key.value in entries:
                first = entries[key.value][0].start_mark.line + 1
                raise self._fault(key, f"repeated key {key.value!r}; it was first given on line {first}")
            entries[key.value] = key, value
        return entries

    def _fault(self, node: yaml.Node, cause: str) -> TableError:
        return TableError([f"{self.name}:{node.start_mark.line + 1}: {clipped(cause)}"])

    def _until_enough_faults(self, items: Iterable[_Item]) -> Iterator[_Item]:
        return itertools.takewhile(lambda _: len(self.faults) <= MOST_FAULTS, items)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except TableError as error:
            self.faults += error.faults


def flow_text(fields: Any) -> str:
    return yaml.safe_dump(fields, default_flow_style=True, sort_keys=False, width=1 << 30).strip()


def describe_choice(route: str, config: Config) -> str:
    return f"{route} {flow_text(dict(config))}" if config else route
