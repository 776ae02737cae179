"""`fp4gemm.estimate`, and the fit behind it."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem
from fp4gemm.sim.clock.chip import MI355X, Chip
from fp4gemm.sim.clock.estimate import estimate_launch
from fp4gemm.sim.toolchain import find_tool
from fp4gemm.tools.estimate.calls import dry_run
from fp4gemm.tools.harness.cases import Case
from scripts.clock import refit
from scripts.clock.fit import Fit
from scripts.clock.published import Timing, asm_timings, read_timings
from scripts.clock.scores import Score

pytestmark = pytest.mark.sim

MOE = MoeProblem(32, 256, 512, 8, 2, layout="aiter")


def test_importing_the_package_imports_neither_triton_nor_the_simulator():
    program = (
        "import sys, fp4gemm; fp4gemm.estimate; sys.exit(bool({'triton', 'fp4gemm.sim'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_estimate_lists_each_launch_with_its_bound_and_names_its_error():
    estimate = fp4gemm.estimate(LinearProblem(64, 7168, 2048), route=Choice("hip_asm", {"tile": "32x128"}))
    quantizer, gemm = estimate.kernels
    assert quantizer.name == "fp4gemm_quantize" and "32x128" in gemm.name
    assert estimate.us == quantizer.us + gemm.us and gemm.causes[gemm.bound] == max(gemm.causes.values())
    assert gemm.us == pytest.approx(6.81, rel=estimate.error.p90)  # aiter's published time
    assert str(estimate).startswith("estimate: ") and f"{estimate.error.p90:.0%} at p90" in str(estimate)


def test_a_rank_with_fewer_experts_than_top_k_and_no_gate_has_an_estimate():
    problem = replace(MOE, experts=2, top_k=4, expert_map=torch.int32, activation=fp4gemm.ReLU2())
    assert fp4gemm.estimate(problem, topk_ids=torch.arange(4, dtype=torch.int32).repeat(32, 1)).us > 0


def test_a_moe_estimate_follows_the_routing():
    problem = MoeProblem(32, 256, 7168, 64, 2)
    spread = torch.arange(64, dtype=torch.int32).view(32, 2)
    few, many = (fp4gemm.estimate(problem, topk_ids=ids) for ids in (spread % 8, spread))
    weights_us = 64 * 3 * 256 * 7168 * 17 / 32 / 8e6  # at the data sheet's bandwidth
    assert many.us > few.us + weights_us / 3 and many.us > weights_us
    assert fp4gemm.estimate(problem) == fp4gemm.estimate(problem)


def test_the_walk_takes_the_paths_that_execution_takes():
    """So the later launches saw the real sort's tables, though no GEMM was executed."""
    case = Case(MOE, "cpu", "skewed")
    with fp4gemm.sim.gfx950() as executed:
        case.check("a4w4", None)
    walked = dry_run(MOE, None, case.routing[1])
    assert any(
        len(launch.trace.paths) > 1 and launch.resources.instructions.mfma for launch in walked.launches
    )
    for real, launch in zip(executed.launches, walked.launches, strict=True):
        cycles = np.array([sum(stretch.mfma_cycles for stretch in path) for path in launch.trace.paths])
        cycles_each = 32 if real.instructions.starting_with("v_mfma_scale_f32_32x32") else 16
        assert cycles[launch.trace.path_of].sum() * launch.trace.waves == cycles_each * real.instructions.mfma


@pytest.mark.parametrize(
    ("problem", "options", "error", "message"),
    [
        ((4, 64, 64), {}, TypeError, "must be a LinearProblem or a MoeProblem"),
        (LinearProblem(4.0, 64, 64), {}, TypeError, "m is 4.0; it must be an int"),
        (LinearProblem(0, 64, 64), {}, ValueError, "M is 0"),
        (LinearProblem(4, 64, 48), {}, ValueError, "K is 48"),
        (LinearProblem(4, 64, 64, "a4w5"), {}, ValueError, "a4w5"),
        (LinearProblem(4, 64, 64), {"route": "fast"}, ValueError, "route is 'fast'"),
        (LinearProblem(4, 64, 64), {"route": "torch"}, ValueError, "no kernels of its own"),
        (LinearProblem(4, 64, 64), {"route": "blas"}, ValueError, "the vendor's library"),
        (LinearProblem(4, 64, 64), {"route": "hip_asm"}, ValueError, "K is 64"),
        (LinearProblem(4, 64, 64), {"topk_ids": torch.zeros(4, 1)}, ValueError, "not a MoeProblem"),
        (LinearProblem(1 << 20, 1 << 20, 256), {}, ValueError, "too large"),
        (LinearProblem(1, 32, 1 << 21), {}, ValueError, "at most 1,048,576 terms"),
        (replace(MOE, m=1 << 18), {}, ValueError, "at most 262,144 slots"),
        (MOE, {"topk_ids": torch.zeros(3, 2).int()}, ValueError, r"must be a tensor of shape \[32, 2\]"),
    ],
)
def test_a_call_with_no_estimate_says_why(problem, options, error, message):
    with pytest.raises(error, match=message):
        fp4gemm.estimate(problem, **options)


def test_a_missing_compiler_is_an_error_and_not_another_route(monkeypatch, tmp_path):
    for name in "llvm-objdump", "llvm-readelf":
        (tmp_path / name).symlink_to(find_tool(name))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ImportError, match="needs clang"):
        fp4gemm.estimate(LinearProblem(4096, 3072, 1536))


@pytest.fixture(scope="module")
def timings():
    """A sample, without the longest loops. `make refit` scores them all."""
    return list(asm_timings([row for row in read_timings("asm_gemm.csv") if int(row["k"]) <= 16384][::25]))


def test_the_shipped_constants_give_the_published_times(timings):
    error = Score.of("", timings, [estimate_launch(timing.traces[0]).us for timing in timings]).error
    assert len(timings) > 30 and error.median < 0.08 and error.p90 < 0.2


def test_the_fit_follows_its_own_rows_and_no_others(timings):
    traces = [timing.traces[0] for timing in timings]
    slow = MI355X._replace(launch=4000.0)
    times = np.array([estimate_launch(trace, slow).us for trace in traces])
    chosen = np.arange(len(traces)) % 3 > 0
    fit = Fit(traces, times)
    fit.collect_paths(MI355X)
    chip = fit.to(chosen)
    before, after = (
        Score("", times, np.array([estimate_launch(trace, each).us for trace in traces])).error.median
        for each in (Chip(), chip)
    )
    assert after < before / 2 and chip.launch > 1.2 * Chip().launch
    fit.measured_us[~chosen] *= 10
    assert fit.to(chosen) == chip


def test_a_family_is_never_split_between_folds(timings):
    folds = refit.folds_by_family(timings)
    assert len({(timing.sizes[1:], fold) for timing, fold in zip(timings, folds, strict=True)}) == len(
        {timing.sizes[1:] for timing in timings}
    )
    assert set(folds) == {0, 1, 2}
    assert list(refit.folds_by_family(timings[1::4])) == list(folds[1::4])


def test_refit_prints_held_out_errors_and_draws_them(timings, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(refit, "asm_timings", lambda rows: iter(timings[::3]))
    refit.refit(plot=tmp_path / "errors.png")
    output = capsys.readouterr().out
    assert "ASM, held-out (N, K)" in output and "ASM, held-out tiles" in output and "GB/s" in output
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_pairs_are_judged_only_within_a_shape_and_past_the_noise():
    timings = [Timing((m,), "", us, []) for m, us in ((1, 10), (1, 10.5), (1, 20), (2, 40))]
    assert refit.pairs_in_order(timings, Score.of("", timings, [10, 30, 20, 1])) == (1, 2)
