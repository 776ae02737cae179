"""Fits the constants of gfx950's cost model to the simulator's estimates, and prints them with their error.

    python -m scripts.gfx950_costs.fit            # from estimates.csv, in about a minute
    python -m scripts.gfx950_costs.fit A.json     # first replace that file with these results

The results are those of `fp4gemm tune SHAPES --estimate --dry-run --json FILE`. It needs the `fit` extra.
Keep the layers of held_out.csv out of them: the rule is scored on those.
"""

import argparse
import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from fp4gemm.backends.gfx950.cost_model import COSTS, Costs, modelled_us
from fp4gemm.backends.gfx950.shortlist import ranked_configs
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Config
from fp4gemm.problem import LinearProblem

ESTIMATES = Path(__file__).with_name("estimates.csv")
_TARGET = named_target("gfx950")
_TILE = ("block_m", "block_n", "block_k", "num_warps", "lds_stages")
_OPTIONS = (*_TILE, "splits", "tile")
_COLUMNS = ("m", "n", "k", "precision", "rotation", "route", *_OPTIONS, "us")
_CONTENDER = 1.7  # times a problem's best. Slower configs mostly spill, which the model does not follow
_SHARED_ERROR = 0.7  # of an error that all a problem's configs share is forgiven, as it changes no order
_PULL = 0.03  # towards today's constants


class Sample(NamedTuple):
    problem: LinearProblem
    route: str
    config: Config
    us: float


def store(results: list[Path]) -> None:
    """Keeps the tiles that the rule chooses among. The search's other variations would only blur the fit."""
    records = [record for path in results for record in json.loads(path.read_bytes())["results"]]
    rows = {}
    for record in (record for record in records if record["op"] == "linear"):
        problem = _problem_of(record | record["options"])
        listed = {_tile_of(each.route, each.config) for each in ranked_configs(problem, _TARGET)}
        for each in record["candidates"]:
            if each["us"] and _tile_of(each["route"], each["config"]) in listed:
                row = record | record["options"] | each["config"] | each
                rows[tuple(row.get(name) for name in _COLUMNS[:-1])] = round(each["us"], 2)
    with ESTIMATES.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([_COLUMNS, *((*row, us) for row, us in rows.items())])


def _problem_of(row: dict[str, Any]) -> LinearProblem:
    m, n, k, rotation = (int(row.get(name) or 0) for name in ("m", "n", "k", "rotation"))
    return LinearProblem(m, n, k, row["precision"], layout="aiter", rotation=rotation or None)


def _tile_of(route: str, config: Config) -> tuple[Any, ...]:
    return route, *(config.get(name) for name in (*_TILE, "waves_per_eu"))


def read_samples() -> list[Sample]:
    samples = []
    for row in csv.DictReader(ESTIMATES.read_text().splitlines()):
        config = {name: row[name] if name == "tile" else int(row[name]) for name in _OPTIONS if row[name]}
        samples.append(Sample(_problem_of(row), row["route"], config, float(row["us"])))
    best = {sample.problem: sample.us for sample in sorted(samples, key=lambda sample: -sample.us)}
    return [sample for sample in samples if sample.us < _CONTENDER * best[sample.problem]]


def log_errors(samples: list[Sample], costs: Costs) -> np.ndarray:
    return np.log([modelled_us(s.route, s.config, s.problem, _TARGET, costs) / s.us for s in samples])


def fit(samples: list[Sample]) -> Costs:
    _, problems = np.unique([hash(sample.problem) for sample in samples], return_inverse=True)

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = log_errors(samples, Costs(*np.exp(logs).tolist()))
        shared = np.bincount(problems, errors) / np.bincount(problems)
        return np.r_[errors - _SHARED_ERROR * shared[problems], _PULL * (logs - np.log(COSTS))]

    logs = least_squares(residuals, np.log(COSTS), loss="soft_l1", f_scale=0.08, max_nfev=25).x
    return Costs(*(float(f"{constant:.3g}") for constant in np.exp(logs)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="*", type=Path)
    if results := parser.parse_args().results:
        store(results)
    samples = read_samples()
    for name, costs in ("today's", COSTS), ("refitted", fitted := fit(samples)):
        median, p90 = np.quantile(np.abs(np.expm1(log_errors(samples, costs))), [0.5, 0.9])
        print(f"{name}: {len(samples)} estimates, error {median:.1%} in the median and {p90:.1%} at p90")
    print(fitted)
