"""What a route and a back end declare about themselves, and the resolved choice that `route=` accepts."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

import torch

from fp4gemm.format.layouts import PLAIN, Layout, round_up
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import Launcher, MoeGradients, MoeOperands, MoeProblem, Problem
from fp4gemm.target import Target

Config = Mapping[str, Any]
FORMS = ("native", "portable")
_RULE_BITS = 8


@dataclass(frozen=True)
class Choice:
    """A route, its config and its form. Options that `config` leaves out are filled in by rule.

    The "native" form is an architecture's own kernel. The "portable" form is a Triton kernel that runs on
    any GPU. It takes gfx950's configs too: it drops their AMD-only options, and cuts a tile down to fit.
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


@dataclass(frozen=True)
class Dependency:
    """Software that a route needs and a machine may lack. Looking for it can be slow."""

    name: str
    why_missing: Callable[[], str | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Route:
    """One way to compute an op. The functions are given a problem of that op, and a target."""

    op: str
    name: str
    # `build(problem, target, **config)` gives the launcher.
    build: Callable[..., Launcher]
    # For each field of the problem but its sizes: the values, or the types of value, that the route computes.
    # A field that is not listed must have its default. So whatever is new is declined until a route lists it.
    supports: Mapping[str, Collection[Any]]
    form: str = "native"
    needs: tuple[Dependency, ...] = ()
    # Why no config can compute a problem of these sizes, or None.
    limits: Callable[[Any, Target], str | None] = lambda problem, target: None
    # The values that each config option may take.
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # A config in today's options, from one that may have an earlier release's. Stored tables hold those.
    upgrade: Callable[[Config], Config] = lambda given: given
    # The given options, with every other one chosen by rule.
    complete: Callable[[Config, Any, Target], Config] = lambda given, problem, target: given
    # For `batch_invariant`: the options that set the order of a row's sums, with values that serve every M.
    # Two routes would differ in that order, so a back end has one such route for each op. The rest decline.
    sum_order: Callable[[Any, Target], Config] | None = None
    # Why the kernel cannot take this complete config, or None.
    rejects: Callable[[Config, Any, Target], str | None] = lambda config, problem, target: None
    # Configs, whole or partial, that are worth the tuner's time. Rejected ones are passed over.
    candidates: Callable[[Any, Target], Iterable[Config]] = lambda problem, target: ({},)
    # Configs a small change away from this complete one, which the tuner tries round its best so far.
    variations: Callable[[Config, Any, Target], Iterable[Config]] = lambda config, problem, target: ()
    # It breaks a promise that the others keep, so the tuner tries it only by name.
    opt_in: bool = False
    # Compiles a config's kernels with no operands. None if they compile at their first launch.
    precompile: Callable[[Any, Config], object] | None = None

    def declines(self, problem: Problem, target: Target) -> str | None:
        """Why this route cannot compute the problem on that target, or None."""
        if problem.batch_invariant and not self.sum_order:
            return "batch_invariant is set, and its order of sums is not the one kept for every M"
        supports = {**self.supports, "batch_invariant": (bool,)}
        for option in fields(problem):
            value, allowed = getattr(problem, option.name), supports.get(option.name, (option.default,))
            if option.default is not MISSING and not is_among(value, allowed):
                if tuple(allowed) == (None,):
                    return f"{option.name} is given; it takes none"
                return f"{option.name} is {value!r}; it supports only {_list_values(allowed)}"
        missing = (reason for name, reason in target.missing for need in self.needs if need.name == name)
        return self.limits(problem, target) or next(missing, None)

    def configure(self, given: Config, problem: Problem, target: Target) -> Config:
        """The complete config, or a ValueError that says what is wrong with the given options."""
        given = self.upgrade(given)
        for option, value in given.items():
            if option not in self.options:
                known = ", ".join(self.options) or "none"
                raise ValueError(f"route {self.name} has no option {option!r}; its options are: {known}")
            allowed = self.options[option]
            if type(value) is not type(allowed[0]) or value not in allowed:
                raise ValueError(f"{option} is {value!r}; route {self.name} allows {_list_values(allowed)}")
        if problem.batch_invariant and self.sum_order:
            config = self._complete_in_order(
                given, self.sum_order(replace(problem, m=1), target), problem, target
            )
        else:
            config = self.complete(given, _for_rules(problem), target)
        if reason := self.rejects(config, problem, target):
            raise ValueError(f"route {self.name} cannot take this config: {reason}")
        return config

    def _complete_in_order(self, given: Config, fixed: Config, problem: Problem, target: Target) -> Config:
        """Where the fixed options leave no room for this M's tile, a smaller M's serves."""
        for halvings in range(max(problem.m, 1).bit_length()):
            smaller = _for_rules(replace(problem, m=problem.m >> halvings))
            config = self.complete({**fixed, **given}, smaller, target)
            changed = [option for option, value in fixed.items() if config[option] != value]
            if not changed and not self.rejects(config, problem, target):
                break
        if changed:
            option = changed[0]
            raise ValueError(
                f"{option} is {config[option]!r}; with batch_invariant it must be {fixed[option]!r}"
            )
        return config


@dataclass(frozen=True)
class Gradients:
    """Backward passes for every layout and option. They are given dense, aligned 2-D tensors with rows."""

    # `grad @ w.dequantize()`, in grad's dtype.
    linear: Callable[[torch.Tensor, MXFP4Tensor], torch.Tensor]
    moe: Callable[[torch.Tensor, MoeOperands, MoeProblem, Target], MoeGradients]


@dataclass(frozen=True, kw_only=True)
class Backend:
    routes: tuple[Route, ...]
    # For each op, the rule for shapes with no row. It gives names of routes, best first.
    rules: Mapping[str, Callable[[Any, Target], Sequence[str]]]
    # What `prepare()` gives, and the size of the usual chip.
    layout: Layout = PLAIN
    compute_units: int = 1
    # None leaves them to the next back end.
    gradients: Gradients | None = None

    def find(self, op: str, name: str) -> Route | None:
        return next((route for route in self.routes if (route.op, route.name) == (op, name)), None)

    def ranked_routes(self, problem: Problem, target: Target) -> Sequence[str]:
        if problem.batch_invariant:
            return [route.name for route in self.routes if route.op == problem.op and route.sum_order]
        return self.rules[problem.op](_for_rules(problem), target)


def rule_size(m: int) -> int:
    """The M that rules are shown: exact to 256, then under 1% more. So a warm-up can ask about every one."""
    return round_up(m, 1 << max(m.bit_length() - _RULE_BITS, 0))


def _for_rules(problem: Problem) -> Problem:
    return problem if (m := rule_size(problem.m)) == problem.m else replace(problem, m=m)


def is_among(value: Any, supported: Collection[Any]) -> bool:
    return value in supported or type(value) in supported


def _list_values(values: Collection[Any]) -> str:
    if isinstance(values, range) and values.step == 1:
        return f"{values[0]} to {values[-1]}"
    return ", ".join(f"any {value.__name__}" if isinstance(value, type) else repr(value) for value in values)
