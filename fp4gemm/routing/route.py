"""What a route declares about itself, and the resolved choice that `route=` accepts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fp4gemm.problem import Problem
from fp4gemm.target import Target

Config = Mapping[str, Any]
FORMS = ("native", "portable")


@dataclass(frozen=True)
class Choice:
    """A route, its config and its form. Options that `config` leaves out are filled in by rule.

    The "native" form is an architecture's own kernel. The "portable" form is the Triton kernel without
    AMD's instructions, which runs on any GPU; it takes gfx950's configs and drops their AMD-only options.
    """

    route: str
    config: Config = field(default_factory=dict)
    form: str = "native"

    def __post_init__(self) -> None:
        if not isinstance(self.route, str):
            raise TypeError(f"Choice's route is {self.route!r}; it must be a route's name")
        if not isinstance(self.config, Mapping) or not all(
            isinstance(value, int | str) for value in self.config.values()
        ):
            raise TypeError(f"Choice's config is {self.config!r}; it must map names to ints, bools or strs")
        if self.form not in FORMS:
            raise ValueError(f"Choice's form is {self.form!r}; it must be 'native' or 'portable'")
        object.__setattr__(self, "config", dict(self.config))

    def __hash__(self) -> int:
        return hash((self.route, frozenset(self.config.items()), self.form))


@dataclass(frozen=True, eq=False)
class Route:
    """One way to compute an op. The functions are given a problem of that op, and a target.

    The launcher is `builder(problem, target, **config)`, found by `backend`, `op` and `name`.
    """

    op: str
    name: str
    backend: str
    # The values that each config option may take.
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # Why no config can compute this problem, or None.
    declines: Callable[[Any, Target], str | None] = lambda problem, target: None
    # The given options, with every other one chosen by rule.
    complete: Callable[[Config, Any, Target], Config] = lambda given, problem, target: given
    # Why the kernel cannot take this complete config, or None.
    rejects: Callable[[Config, Any, Target], str | None] = lambda config, problem, target: None
    # Configs, whole or partial, that are worth the tuner's time. Rejected ones are passed over.
    candidates: Callable[[Any, Target], Iterable[Config]] = lambda problem, target: ({},)
    # Configs a small change away from this complete one, which the tuner tries round its best so far.
    variations: Callable[[Config, Any, Target], Iterable[Config]] = lambda config, problem, target: ()

    @property
    def form(self) -> str:
        return "portable" if self.backend == "portable" else "native"

    def configure(self, given: Config, problem: Problem, target: Target) -> Config:
        """The complete config, or a ValueError that says what is wrong with the given options."""
        for option, value in given.items():
            if option not in self.options:
                known = ", ".join(self.options) or "none"
                raise ValueError(f"route {self.name} has no option {option!r}; its options are: {known}")
            allowed = self.options[option]
            if type(value) is not type(allowed[0]) or value not in allowed:
                raise ValueError(f"{option} is {value!r}; route {self.name} allows {_list_values(allowed)}")
        config = self.complete(given, problem, target)
        if reason := self.rejects(config, problem, target):
            raise ValueError(f"route {self.name} cannot take this config: {reason}")
        return config


@dataclass(frozen=True)
class RouteSet:
    """The routes of one architecture, and its rule for shapes with no row: route names, best first."""

    routes: tuple[Route, ...]
    rule: Callable[[Any, Target], Sequence[str]]

    def find(self, op: str, name: str) -> Route | None:
        return next((route for route in self.routes if (route.op, route.name) == (op, name)), None)


def _list_values(values: Sequence[Any]) -> str:
    if isinstance(values, range) and values.step == 1:
        return f"{values[0]} to {values[-1]}"
    return ", ".join(map(repr, values))
