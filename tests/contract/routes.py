"""Every route that can run, as parameters for the `route` fixture. Select them by id: `-k native`."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, MXFP4Tensor
from fp4gemm.backends.gfx950.aiter.bridge import why_aiter_is_missing
from fp4gemm.backends.registry import NATIVE_BACKENDS
from fp4gemm.precision import PRECISIONS
from fp4gemm.routing.router import routes_for
from fp4gemm.target import target_of

GPU_ARCH = target_of(torch.device("cuda")).arch if torch.cuda.is_available() else None
MARKS = {"cpu": (), "sim": pytest.mark.sim, "gpu": pytest.mark.gpu}


@dataclass(frozen=True)
class Runner:
    """Calls one route. Arguments may be on any device and in any layout; results come back on the CPU."""

    place: str
    name: str
    form: str = "native"
    layout: str | None = None  # None for whatever prepare() gives
    config: dict = field(default_factory=dict, hash=False)

    def __str__(self):
        form = self.form if self.place == "gpu" and self.name != "torch" else None
        layout = self.layout if self.form == "portable" else None
        kernel = self.config.get("down", "combining" * ("combine_tokens" in self.config))
        return "-".join(part for part in (self.place, form, layout, self.name, kernel) if part)

    @property
    def device(self):
        return "cuda" if self.place == "gpu" else "cpu"

    @property
    def arch(self):
        return {"cpu": "cpu", "sim": "gfx950", "gpu": GPU_ARCH}[self.place]

    @property
    def marks(self):
        """`make test` has no time for a third MoE runner in the simulator."""
        late = self.place == "sim" and "combine_tokens" in self.config
        return [MARKS["sim"], pytest.mark.true_size] if late else MARKS[self.place]

    @property
    def choice(self):
        return Choice(self.name, self.config, self.form)

    def uses_fp8(self, precision):
        on_hopper = (self.arch, self.form) == ("sm_90", "native") and precision != "a16w4"
        return on_hopper and self.name in ("split_k", "two_pass", "two_stage", "per_slot")

    def supports(self, op, option, value):
        routes = routes_for(op, self.arch or "sm_90")
        route = next(route for route in routes if (route.name, route.form) == (self.name, self.form))
        return not {value, type(value)}.isdisjoint(route.supports.get(option, ()))

    def fit(self, n, k):
        """The nearest N and K that the route takes. tests/aiter asserts that hip_asm declines the rest."""
        return (n + -n % 32, k + -k % 256) if self.name == "hip_asm" else (n, k)

    def put(self, value):
        """A tensor on this device, or a weight on it and in this route's layout."""
        if isinstance(value, MXFP4Tensor):
            moved = value.to(self.device)
            return moved.with_layout(self.layout) if self.layout else moved.prepare()
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def launch(self, op, *args, **options):
        """Passes the arguments as they are, and leaves the result on the device."""
        try:
            return op(*args, **{"route": self.choice, **options})
        except ValueError as refusal:
            if "cannot take this config" in str(refusal) and "combine_tokens" in str(refusal):
                pytest.skip(str(refusal))
            raise

    def call(self, op, *args, **options):
        return self.launch(op, *map(self.put, args), **{k: self.put(v) for k, v in options.items()}).cpu()

    def linear(self, *args, **options):
        return self.call(fp4gemm.linear, *args, **options)

    def moe(self, *args, **options):
        return self.call(fp4gemm.moe, *args, **options)

    def running(self, execute=True):
        """The block in which to call this route. Where no result is read, the simulator need not execute."""
        return fp4gemm.sim.gfx950(execute=execute) if self.place == "sim" else nullcontext()


def _runners(ours, aiters=(), only_portable=()):
    # Without a GPU the native ones are listed, and show as skipped.
    native = ours if GPU_ARCH in (None, *NATIVE_BACKENDS) else ()
    if GPU_ARCH == "gfx950" and not why_aiter_is_missing():
        native += aiters
    return [
        Runner("cpu", "torch", layout="plain"),
        *(Runner("sim", name) for name in ours + aiters),
        *(Runner("gpu", name) for name in native),
        *(
            Runner("gpu", name, "portable", layout)
            for layout in ("plain", "aiter")
            for name in ours + only_portable
        ),
        Runner("gpu", "torch", layout="plain"),
    ]


RUNNERS = {
    "linear": _runners(("direct", "split_k", "two_pass"), ("hip_asm",), ("blas",)),
    "moe": _runners(("two_stage",)),
}
for place in ("sim", "gpu") if GPU_ARCH == "gfx950" else ("sim",):
    RUNNERS["moe"] += [Runner(place, "per_token"), Runner(place, "two_stage", config={"combine_tokens": 128})]
if GPU_ARCH in (None, "sm_90"):
    RUNNERS["linear"].append(Runner("gpu", "one_pass"))
    # sm_90's second down kernel, which the rule takes only for many tokens.
    RUNNERS["moe"].append(Runner("gpu", "two_stage", config={"down": "rows", "down_slabs": 2}))
    RUNNERS["moe"].append(Runner("gpu", "per_slot"))


def on_routes(
    op,
    *,
    places=("cpu", "sim", "gpu"),
    only=None,
    without=(),
    both_layouts=False,
    precisions=False,
    needs=None,
):
    """Runs a test on each route, and with `precisions` in each precision that the route takes.

    `needs` is a field of the problem and a value, which a route must support to take part.
    The portable kernels are built for aiter's layout as well only where a test is about reading weights.
    """
    runners = [
        runner
        for runner in RUNNERS[op]
        if runner.place in places
        and runner.name not in without
        and (needs is None or runner.supports(op, *needs))
        and only in (None, runner.name)
        and (precisions or only or runner.supports(op, "precision", "a4w4"))
        and (both_layouts or runner.layout != "aiter")
    ]
    cases = [(runner,) for runner in runners]
    if precisions:
        cases = [(r, p) for r in runners for p in PRECISIONS if r.supports(op, "precision", p)]
    return pytest.mark.parametrize(
        ("route", "precision")[: 1 + precisions],
        [pytest.param(*case, id="-".join(map(str, case)), marks=case[0].marks) for case in cases],
        indirect=["route"],
    )
