"""Refits the clock's constants, and prints its errors on timings that the fit never saw.

python -m scripts.clock.refit --aiter CLONE --plot docs/estimates.png --write
"""

import gc
import itertools
import json
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.progress import track

from fp4gemm.files import write_atomically
from fp4gemm.sim.clock.chip import FITTED_FILE, Chip
from fp4gemm.sim.clock.estimate import estimate_launch
from scripts.clock.aiter_source import moe_timings, triton_timings
from scripts.clock.fit import Fit
from scripts.clock.published import FOLDS, SEALED_FOLD, Timing, asm_timings, family_folds, read_timings
from scripts.clock.reports import report_timings
from scripts.clock.scores import Score, plot_scores

_DISTINCT = 1.1  # two times are in an order only if they differ by this factor


def refit(
    aiter: Annotated[
        Path | None, typer.Option(help="A clone of ROCm/aiter, to score its Triton and MoE kernels too.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw estimates against measurements here.")] = None,
    write: Annotated[bool, typer.Option("--write", help="Make the result the clock's own.")] = False,
    traces: Annotated[
        Path | None, typer.Option(help="Keep traces in this folder. Empty it when tracing changes.")
    ] = None,
    report: Annotated[
        list[Path] | None, typer.Option(help="Fit to this file of `fp4gemm report` too. Repeatable.")
    ] = None,
    every: Annotated[int, typer.Option(min=1, max=100, help="Use only every n-th ASM timing.")] = 1,
) -> None:
    """Fit the clock to aiter's ASM timings, and print its errors on timings that the fit never saw."""
    if write and (aiter is None or every > 1):
        raise typer.BadParameter("--write records the errors too, so it needs --aiter and every timing")
    ours = [timing for path in report or () for timing in report_timings(path)]
    if aiter:  # first, so that a wrong clone or a missing FlyDSL is found before the long fit
        triton = _traced("triton_gemm", partial(triton_timings, aiter), traces)
        moe = _traced("moe_stages", partial(moe_timings, aiter), traces)
    asm = _traced("asm_gemm", asm_timings, traces, every)
    fit = Fit([timing.traces[0] for timing in asm + ours], [timing.us for timing in asm + ours])
    chip = Chip(*(float(f"{constant:.4g}") for constant in fit.to_all()))
    for name, ns in chip._asdict().items():
        print(f"{name:18}{ns:10.4g}" + f"  ({1 / ns:.0f} GB/s)" * name.endswith("_byte"))

    families, tiles = folds_by_family(asm), _folds_by_tile(asm)
    by_family = held_out("ASM, held-out (N, K)", asm, fit, families)
    scores = [by_family, held_out("ASM, held-out tiles", asm, fit, tiles)]
    sealed = by_family.only(families == SEALED_FOLD, "  of which sealed families")
    short = by_family.only(np.array([timing.sizes[2] <= 5120 for timing in asm]), "  of which K up to 5120")
    lines = [str(score) for score in (by_family, sealed, short, scores[1])]
    if aiter:
        overhead, with_overhead = fit_overhead(Score.of("Triton", triton, _estimates(triton, chip)))
        scores += [with_overhead, Score.of("MoE stages", moe, _estimates(moe, chip))]
        in_order, pairs = pairs_in_order(triton, with_overhead)
        lines += [f"{with_overhead}  overhead {overhead:.2f} us; {in_order} of {pairs} pairs in order"]
        lines += [str(scores[-1])]
    if ours:
        unaided = fit.to(np.arange(len(asm + ours)) < len(asm))
        for name, constants in ("Reports, held out", unaided), ("Reports, fitted", chip):
            lines.append(str(Score.of(name, ours, _estimates(ours, constants))))
    print("\n".join(lines))

    if plot:
        plot_scores([by_family, *scores[2:]], plot)
    if write:
        errors = {"linear": np.max([score.error for score in scores[:3]], 0), "moe": scores[3].error}
        fitted = {"chip": chip._asdict(), "errors": {op: np.round(e, 3).tolist() for op, e in errors.items()}}
        write_atomically(FITTED_FILE, json.dumps(fitted, indent=2).encode() + b"\n")


def folds_by_family(timings: Sequence[Timing]) -> np.ndarray:
    folds = family_folds()
    return np.array([folds[timing.sizes[1:]] for timing in timings])


def _folds_by_tile(timings: Sequence[Timing]) -> np.ndarray:
    """The tiles are dealt out in turn, the commonest first."""
    order = [tile for tile, _ in Counter(timing.kernel for timing in timings).most_common()]
    return np.array([order.index(timing.kernel) % FOLDS for timing in timings])


def held_out(label: str, timings: Sequence[Timing], fit: Fit, folds: np.ndarray) -> Score:
    """Each timing beside its estimate by constants fitted to the other folds."""
    reported = np.ones(len(fit.traces) - len(folds), bool)
    chips = [fit.to(np.r_[folds != fold, reported]) for fold in range(FOLDS)]
    return Score.of(
        label, timings, [_estimates([t], chips[f])[0] for t, f in zip(timings, folds, strict=True)]
    )


def fit_overhead(score: Score) -> tuple[float, Score]:
    """The leaderboard times between events, which adds the same unknown amount to every call."""
    overhead = float(np.median(score.measured - score.estimated))
    return overhead, score._replace(estimated=score.estimated + overhead)


def pairs_in_order(timings: Sequence[Timing], score: Score) -> tuple[int, int]:
    """Of the pairs of configs for one shape whose times are distinct: those rightly ordered, and all."""
    verdicts = [
        score.estimated[fast] < score.estimated[slow]
        for fast, slow in itertools.permutations(range(len(timings)), 2)
        if timings[fast].sizes == timings[slow].sizes and timings[slow].us > _DISTINCT * timings[fast].us
    ]
    return sum(verdicts), len(verdicts)


def _estimates(timings: Sequence[Timing], chip: Chip) -> list[float]:
    return [sum(estimate_launch(trace, chip).us for trace in timing.traces) for timing in timings]


def _traced(
    name: str, trace: Callable[[list[dict[str, str]]], Iterator[Timing]], folder: Path | None, every: int = 1
) -> list[Timing]:
    kept = folder and folder / f"{name}-{every}.pickle"
    if kept and kept.exists():
        return pickle.loads(kept.read_bytes())
    rows = read_timings(f"{name}.csv")[::every]
    total = len(rows) * (2 if "us2" in rows[0] else 1)
    timings = list(track(trace(rows), f"tracing {name}", total, console=Console(stderr=True)))
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, pickle.dumps(timings))
    return timings


if __name__ == "__main__":
    gc.disable()  # a replay makes millions of tuples and no cycle, and searching them doubles its time
    typer.run(refit)
