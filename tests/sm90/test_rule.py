"""The rule and its cost model, against the times that an H100 gave."""

import json
import statistics

import pytest

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.sm90.cost_model import H100_COSTS
from fp4gemm.routing.router import decide
from fp4gemm.tune import fit_sm90

TIMINGS = fit_sm90.read_timings()


def test_the_rule_takes_the_route_that_was_measured_faster():
    losses = []
    for problem, timings in fit_sm90.by_problem(TIMINGS).items():
        best = {timing.route: timing.us for timing in sorted(timings, key=lambda timing: -timing.us)}
        route = decide(problem, named_target("sm_90"), ()).route.name
        if len(best) == 2 and route != "direct":
            losses.append(best[route] / min(best.values()))
    assert len(losses) > 15
    assert statistics.geometric_mean(losses) < 1.02
    assert max(losses) < 1.1


def test_the_cost_model_picks_nearly_the_best_tiling():
    regrets = fit_sm90.regrets(TIMINGS, lambda problem: H100_COSTS)
    assert statistics.geometric_mean(regrets) < 1.025


def test_the_fit_finds_a_constant_that_has_changed():
    costs = H100_COSTS._replace(token_shared=1.5 * H100_COSTS.token_shared)
    made_up = [timing._replace(us=fit_sm90.estimate(timing, costs)) for timing in TIMINGS[::4]]
    assert fit_sm90.fit(made_up).token_shared == pytest.approx(costs.token_shared, rel=0.05)


def test_the_tuners_results_become_timings(tmp_path, monkeypatch):
    problem = TIMINGS[0].problem
    choice = decide(problem, named_target("sm_90"), (), "two_pass").choice
    ruled, tuned, failed = (
        {"route": "two_pass", "config": choice.config, "us": us} for us in (7.5, 7.0, None)
    )
    shape = {name: getattr(problem, name) for name in ("m", "n", "k", "precision")}
    shape |= {"before": tuned, "rule": ruled, "candidates": [tuned, ruled, failed]}
    (tmp_path / "tuned.json").write_text(json.dumps({"results": [shape]}))
    monkeypatch.setattr(fit_sm90, "TIMINGS", tmp_path / "timings.csv")
    fit_sm90.write_timings([tmp_path / "tuned.json"])
    (timing,) = fit_sm90.read_timings()
    assert (timing.problem, timing.pipeline.block_n, timing.us) == (problem, choice.config["block_n"], 7.5)
