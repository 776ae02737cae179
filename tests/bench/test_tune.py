import json
import re
from pathlib import Path

import pytest

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem
from fp4gemm.routing.table.files import read_rows
from fp4gemm.tools.tune import run as tuning_run
from fp4gemm.tools.tune import search as tuner
from tests.cli.invoke import invoke

TABLE = Path("routes.yaml")
OLD_TABLE = """\
# Ours.
version: 1
cpu:
  linear:
    # Decode.
    - {m: [65, 128], n: 64, k: 256, route: fake, config: {kernel: %s}, source: published}  # from a paper
    - {m: 7,   n: 32, k: 64, route: torch}

# The end.
"""


def tune(arguments, status=0):
    output = invoke(f"tune --jobs 1 --json result.json {arguments}", status)
    return output, json.loads(Path("result.json").read_text())["results"]


def kernel_for(problem, monkeypatch):
    monkeypatch.setenv("FP4GEMM_ROUTES", str(TABLE))
    fp4gemm.reload_routes()
    return fp4gemm.resolve(problem, "cpu").config["kernel"]


def failures(record):
    return {c["config"]["kernel"]: c["failure"] for c in record["candidates"] if "failure" in c}


def test_fast_but_wrong_kernels_lose_and_are_never_timed(use_kernels):
    use_kernels("usual", "skips_k_tail", "writes_nothing", "spoils_x", "quick")
    output, [record] = tune("4x64x1664 --rounds 0")
    assert record["chosen"] == {"route": "fake", "config": {"kernel": "quick"}, "us": 7.0}
    assert {kernel: why.split(":")[0] for kernel, why in failures(record).items()} == dict.fromkeys(
        ["skips_k_tail", "writes_nothing", "spoils_x"], "wrong"
    )
    assert [c["us"] for c in record["candidates"]] == [7, 10, None, None, None]
    assert "fake {kernel: skips_k_tail} lost: wrong" in output
    assert "rule / best is 1.429" in output


def test_survives_candidates_that_raise_crash_and_hang(use_kernels):
    use_kernels("usual", "raises", "crashes", "hangs", "quick")
    _, [record] = tune("4x64x256 --rounds 0 --timeout 2")
    assert record["chosen"]["config"] == {"kernel": "quick"}
    assert "out of registers" in failures(record)["raises"]
    assert failures(record)["crashes"] == "crash: its process ended by SIGKILL"
    assert failures(record)["hangs"] == "hang: no result in 2 s"


def test_dead_row_the_tuned_m_is_used_and_nothing_else_changes(use_kernels, monkeypatch):
    use_kernels("usual", "quick")
    TABLE.write_text(OLD_TABLE % "slow")
    tune("96x64x256 --rounds 0")
    kernels = [kernel_for(LinearProblem(m, 64, 256), monkeypatch) for m in (64, 65, 95, 96, 97, 128, 129)]
    assert kernels == ["usual", "slow", "slow", "quick", "slow", "slow", "usual"]
    lines, old_lines = TABLE.read_text().splitlines(), OLD_TABLE.splitlines()
    machines = ["version: 2", "machines:", "  gpu: {gpu: 'Fake #1', versions: 'a 1, b 2'}"]
    assert (lines[:7], lines[-3:]) == ([old_lines[0], *machines, *old_lines[2:5]], old_lines[-3:])
    assert lines[-4].endswith("  # from a paper")
    measured = read_rows(TABLE)[1]
    assert measured.source == "measured"
    assert measured.measurement == {"us": 7.0, "gpu": "Fake #1", "versions": "a 1, b 2"}
    assert sorted(path.name for path in Path().iterdir()) == ["result.json", "routes.yaml"]


def test_keeps_the_old_row_when_the_gain_is_noise(use_kernels):
    use_kernels("slow", "level")
    TABLE.write_text(OLD_TABLE % "usual")
    _, [record] = tune("96x64x256")
    assert (record["verdict"], record["best"]["us"], record["before"]["us"]) == ("kept", 9.9, 10)
    assert TABLE.read_text() == OLD_TABLE % "usual"
    assert tune("96x64x256 --min-gain 0.5")[1][0]["verdict"] == "replaced"


def test_a_gain_that_one_pass_contradicts_is_noise():
    old, new = Choice("direct"), Choice("split_k")
    contest = tuner.Search(LinearProblem(1, 1, 32), [old, new], old, None, old)
    contest.final_us = {old: [10, 10, 10], new: [8, 11, 8]}
    assert tuner.winner(contest, 0.02) == old
    contest.final_us[new][1] = 9
    assert tuner.winner(contest, 0.02) == new


def test_a_wrong_old_row_is_replaced_even_by_a_slower_one(use_kernels, monkeypatch):
    use_kernels("slow")
    TABLE.write_text(OLD_TABLE % "skips_k_tail")
    tune("65x64x256")
    assert kernel_for(LinearProblem(65, 64, 256), monkeypatch) == "slow"


def test_writes_nothing_and_fails_when_no_candidate_is_right(use_kernels):
    use_kernels("skips_k_tail")
    assert tune("4x64x256", status=1)[1][0]["verdict"] == "failed"
    assert not TABLE.exists()


@pytest.mark.parametrize(
    ("options", "kernel"), [("--rounds 1", "quicker"), ("", "quickest"), ("--budget 0", "quick")]
)
def test_climbs_from_the_fastest_config(use_kernels, options, kernel):
    use_kernels("usual", "quick")
    _, [record] = tune(f"4x64x256 --dry-run {options}")
    assert record["chosen"]["config"] == {"kernel": kernel}
    assert not TABLE.exists()


def test_resumes_after_an_interruption(use_kernels, monkeypatch):
    use_kernels("usual", "quick")
    held = []

    def hold_finals(contest, runner):
        held.append(contest.problem.m)
        if held == [1, 2]:
            raise KeyboardInterrupt
        tuner.hold_finals(contest, runner)

    monkeypatch.setattr(tuning_run, "hold_finals", hold_finals)
    tune("1x64x256 --m 1,2,3", status=130)
    assert len(read_rows(TABLE)) == 1
    _, records = tune("1x64x256 --m 1,2,3")
    assert held == [1, 2, 2, 3]
    assert ["resumed" in record for record in records] == [True, False, False]
    assert [row.sizes["m"] for row in read_rows(TABLE)] == [(1, 1), (2, 2), (3, 3)]
    assert not Path("routes.yaml.tuning").exists()


def test_tunes_recorded_misses_into_an_overlay_that_does_not_exist_yet(use_kernels, monkeypatch):
    use_kernels("usual", "quick")
    Path("misses.csv").write_text(
        "m,n,k,experts,top_k,precision\n5,64,256,,,a16w4\n7,64,256,,,a16w4\n3,32,64,5,3,a4w4\n"
    )
    monkeypatch.setenv("FP4GEMM_ROUTES", "mine.yaml")
    tune("misses.csv --bucket --rounds 0")
    rows = read_rows(Path("mine.yaml"))
    assert [(row.op, row.precision, row.sizes["m"]) for row in rows] == [
        ("linear", "a16w4", (5, 8)),
        ("moe", "a4w4", (3, 4)),
    ]
    assert fp4gemm.resolve(MoeProblem(3, 32, 64, 5, 3), "cpu").config == {"kernel": "quick"}


def test_a_miss_on_unprepared_weights_leaves_the_prepared_ones_their_row(use_kernels, monkeypatch):
    use_kernels("usual", "quick")
    TABLE.write_text(OLD_TABLE % "slow")
    Path("misses.csv").write_text("m,n,k,layout\n96,64,256,aiter\n")
    tune("misses.csv --rounds 0")
    kernels = [
        kernel_for(LinearProblem(96, 64, 256, layout=name), monkeypatch) for name in ("aiter", "plain")
    ]
    assert kernels == ["quick", "slow"]


def test_a_model_gets_a_row_for_every_m_and_a_review(use_kernels):
    use_kernels("usual", "quick")
    TABLE.write_text(
        "version: 1\ncpu:\n  linear:\n    - {m: 4, n: 64, k: 32, route: fake, config: {kernel: quick}}\n"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "attention_bias": True, **sizes}))
    output, _ = tune("--model config.json --tp 2 --m 1,2,4 --precision a4w4 --rounds 0")
    assert re.search(r"o_proj +\| Mx64x32 a4w4 +\| 1 \| fake +\| +10.00 \| fake \| +7.00 \| +1.43x", output)
    assert output.endswith("13 rows, no faults\nEvery call of this model on up to 4 tokens has a row.\n")
    assert (
        "Mx96x64 a4w4 is left to the rule at M = 5..8" in tune("--model . --tp 2 --m 16 --precision a4w4")[0]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("4x64x256 --route fak", "did you mean 'fake'?"),
        ("4x64x256 --table nowhere/t.yaml", "there is no folder nowhere"),
        ("4x64x256 --m 1,x", "--m is '1,x'"),
        ("4x64x48", "K is 48"),
        ("4x64x256 --table broken.yaml", "broken.yaml:1: "),
    ],
)
def test_bad_input_is_refused_before_any_work(use_kernels, arguments, message):
    use_kernels("usual")
    Path("broken.yaml").write_text("version: 3\n")
    assert message in invoke(f"tune {arguments}", 1)
    assert [path.name for path in Path().iterdir()] == ["broken.yaml"]
