"""The rule and its cost model, against the times that an H100 gave."""

import json
import random
import statistics
from dataclasses import replace

import numpy as np
import pytest

from fp4gemm import Choice, LinearProblem
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.sm90.cost_model import H100_COSTS, estimated_us
from fp4gemm.backends.sm90.geometry.dense import DensePipeline, InPlacePipeline
from fp4gemm.backends.sm90.linear_heuristics import complete_two_pass
from fp4gemm.backends.sm90.shortlist import MOST_LOSS, shortlisted
from fp4gemm.routing.router import decide
from scripts.hopper_costs import fit as fit_sm90

TIMINGS = fit_sm90.read_timings()


def test_the_rule_takes_the_route_that_was_measured_faster():
    losses = []
    for problem, timings in fit_sm90.by_problem(TIMINGS).items():
        best = {timing.route: timing.us for timing in sorted(timings, key=lambda timing: -timing.us)}
        route = decide(problem, named_target("sm_90"), ()).route.name
        if len(best) > 1 and route != "direct":
            losses.append(best[route] / min(best.values()))
    assert len(losses) > 15
    assert statistics.geometric_mean(losses) < 1.02
    assert max(losses) < 1.1


def test_the_cost_model_picks_nearly_the_best_tiling():
    regrets = fit_sm90.regrets(TIMINGS, lambda problem: H100_COSTS)
    assert statistics.geometric_mean(regrets) < 1.025


def test_a_layer_needs_few_configs_and_no_size_loses_much_by_that():
    target, layer = named_target("sm_90"), LinearProblem(1, 14336, 4096, layout="hopper")

    def us(problem, config):
        return estimated_us(problem, DensePipeline.of(problem, problem.k, config), target)

    shared, best, losses = set(), set(), {}
    for m in range(512, 8193, 64):
        problem = replace(layer, m=m)
        # With any option given, the rule looks for that size's own best.
        picks = [complete_two_pass(given, problem, target) for given in ({}, {"fp8": True})]
        shared.add(Choice("two_pass", picks[0]))
        best.add(Choice("two_pass", picks[1]))
        losses[m] = us(problem, picks[0]) / us(problem, picks[1])
    assert len(shared) < len(best)
    assert statistics.geometric_mean(losses.values()) < 1.02 and max(losses.values()) <= MOST_LOSS
    assert {losses[1 << power] for power in range(9, 14)} == {1}


def test_narrow_tiles_leave_the_busiest_block_the_fewest_tokens_in_as_many_waves():
    draw, gains = random.Random(0), 0
    for _ in range(300):
        m, columns, block_m = draw.randrange(1, 5000), draw.randrange(1, 100), draw.randrange(168, 265, 8)
        pipeline = InPlacePipeline(512, False, block_m, 128, 1, narrow=True)
        cuts = [
            [block_m] * ((columns - cut) * -(-m // block_m))
            + [pipeline.narrow_m] * (cut * -(-m // pipeline.narrow_m))
            for cut in range(columns + 1)
        ]
        # Block 0 takes the first tile of each wave, which is the widest.
        best = min(sum(tiles[::132]) for tiles in cuts if len(tiles[::132]) == len(cuts[0][::132]))
        chosen = cuts[pipeline.narrow_columns(m, 128 * columns, 132)]
        assert sum(chosen[::132]) == best == pipeline.busiest_tokens(m, 128 * columns, 132)
        gains += best < sum(cuts[0][::132])
    assert gains > 50


def test_the_shortlist_adds_only_what_some_size_needs():
    us = np.array([[1, 1.02, 2, np.inf], [2, 1, 1, 2], [2, 2, 1.02, 1.02], [2, 2, 2, 1]])
    work = np.ones_like(us)
    assert shortlisted(us, work, 0) == [0, 0, 2, 2]
    work[2, 3] = 1.25
    assert shortlisted(us, work, 0) == [0, 1, 1, 3]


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
