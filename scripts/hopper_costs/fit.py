"""Fits the constants of sm_90's cost model to measured tilings, and prints how well they choose.

    python -m scripts.hopper_costs.fit                  # from h100_tilings.csv, with no GPU
    python -m scripts.hopper_costs.fit A.json B.json    # first replace that file with these results

The results are those of `fp4gemm tune SHAPES --rounds 0 --dry-run --json FILE`. It needs the `fit` extra.
"""

import argparse
import csv
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.sm90.cost_model import H100_COSTS, Costs, estimated_us
from fp4gemm.backends.sm90.geometry.dense import DensePipeline
from fp4gemm.backends.sm90.linear_heuristics import ROLES
from fp4gemm.problem import LinearProblem

TIMINGS = Path(__file__).with_name("h100_tilings.csv")
_OPTIONS = ("block_m", "block_n", "splits", "groups_k", "resident", "steps", "stages", "ahead")
_FOLDS = 4


class Timing(NamedTuple):
    problem: LinearProblem
    route: str
    pipeline: DensePipeline
    us: float


def write_timings(results: Sequence[Path]) -> None:
    rows = [
        {**shape, **tried, **tried["config"], "ahead": int(tried["config"].get("ahead", False))}
        for path in results
        for shape in json.loads(path.read_bytes())["results"]
        for tried in shape["candidates"]
        # The model knows nothing of the options that only a tuned row sets.
        if tried["route"] in ROLES and tried["us"] and not _is_tuned_row(shape, tried)
    ]
    with TIMINGS.open("w", newline="", encoding="utf-8") as file:
        columns = "m", "n", "k", "precision", "route", *_OPTIONS, "us"
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _is_tuned_row(shape: dict[str, dict[str, object]], tried: dict[str, object]) -> bool:
    return tried == shape["before"] != shape["rule"]


def read_timings() -> list[Timing]:
    def timing(row: dict[str, str]) -> Timing:
        problem = LinearProblem(
            int(row["m"]), int(row["n"]), int(row["k"]), row["precision"], layout="hopper"
        )
        config = {"fp8": True, **{option: int(row[option]) for option in _OPTIONS}}
        pipeline = ROLES[row["route"]].of(problem, problem.k, config)
        return Timing(problem, row["route"], pipeline, float(row["us"]))

    with TIMINGS.open(newline="", encoding="utf-8") as file:
        return list(map(timing, csv.DictReader(file)))


def by_problem(timings: Sequence[Timing]) -> dict[LinearProblem, list[Timing]]:
    grouped: dict[LinearProblem, list[Timing]] = {}
    for timing in timings:
        grouped.setdefault(timing.problem, []).append(timing)
    return grouped


def estimate(timing: Timing, costs: Costs) -> float:
    return estimated_us(timing.problem, timing.pipeline, named_target("sm_90"), costs)


def fit(timings: Sequence[Timing]) -> Costs:
    """Only ranks matter, so an error that a shape's tilings share counts for little, as do slow tilings."""
    from scipy.optimize import least_squares

    groups, start = list(by_problem(timings).values()), np.log(H100_COSTS)

    def residuals(logs: np.ndarray) -> np.ndarray:
        costs, parts = Costs(*np.exp(logs).tolist()), []
        for group in groups:
            us = np.array([timing.us for timing in group])
            errors, weights = np.log([estimate(timing, costs) for timing in group] / us), (us.min() / us) ** 2
            parts.append(weights * (errors - 0.8 * np.average(errors, weights=weights)))
        # A weak pull holds the constants of which the timings say little.
        return np.concatenate([*parts, 0.05 * (logs - start)])

    best = least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=15).x
    return Costs(*(float(f"{value:.3g}") for value in np.exp(best)))


def regrets(timings: Sequence[Timing], costs_for: Callable[[LinearProblem], Costs]) -> list[float]:
    """For each shape, the time of the tiling with the least estimate over that of the fastest."""

    def regret(problem: LinearProblem, group: list[Timing]) -> float:
        sound = [timing for timing in group if not timing.pipeline.is_cramped] or group
        return min(sound, key=lambda timing: estimate(timing, costs_for(problem))).us / min(
            t.us for t in group
        )

    return [regret(problem, group) for problem, group in by_problem(timings).items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="*", type=Path)
    if results := parser.parse_args().results:
        write_timings(results)
    timings = read_timings()
    layers = sorted({(timing.problem.n, timing.problem.k) for timing in timings})

    def fold_of(problem: LinearProblem) -> int:
        return layers.index((problem.n, problem.k)) % _FOLDS

    fitted = fit(timings)
    without = [
        fit([timing for timing in timings if fold_of(timing.problem) != fold]) for fold in range(_FOLDS)
    ]
    print(f"{len(timings)} timings of {len(by_problem(timings))} shapes. The pick's time over the best:")
    for name, found in (
        ("shipped constants", regrets(timings, lambda problem: H100_COSTS)),
        ("fitted again", regrets(timings, lambda problem: fitted)),
        ("fitted without the shape's layer", regrets(timings, lambda problem: without[fold_of(problem)])),
    ):
        print(f"  {name}: {statistics.geometric_mean(found):.3f} in geomean, {max(found):.2f} at most")
    print(fitted)


if __name__ == "__main__":
    main()
