import json
from pathlib import Path

import pytest

from fp4gemm.tools.bench import comparison, report
from fp4gemm.tools.harness.workers import Worker
from tests.cli.invoke import invoke


def cells(output, first):
    line = next(line for line in output.splitlines() if line.startswith(f"| {first} "))
    return [cell.strip() for cell in line.strip("| ").split("|")][1:]


def test_a_rotated_weight_is_timed_against_a_plain_one(use_kernels):
    use_kernels("usual")
    output = invoke("bench 4x64x256 --precision a8w4 --rotated --jobs 1")
    assert cells(output, "shape")[:2] == ["a8w4", "a8w4 rotated"]
    assert cells(output, "shape")[-3:-1] == ["a8w4 vs Humming a8", "a8w4 rotated vs a8w4"]
    assert cells(output, "4x64x256")[-3:-1] == ["-", "1.00x"]


def test_times_ours_beside_the_peers_that_are_there_and_right(use_kernels):
    use_kernels("usual")
    options = "--precision a4w4 --precision a16w4 --load even --load skewed --processes 2 --jobs 1"
    output = invoke(f"bench 4x64x256 8x32x64x5x3 {options} --json b.json")
    # a4w4, a16w4, Humming, nimble, careless, floor; against the best right peer, and against Humming.
    assert cells(output, "4x64x256")[:8] == [
        "10.00",
        "10.00",
        "30.00",
        "15.00",
        "failed",
        "5.00",
        "1.50x",
        "3.00x",
    ]
    assert "absent is missing: not installed" in output
    assert "careless failed on 4x64x256: wrong: relative error 1" in output

    results = json.loads(Path("b.json").read_text())
    assert list(results["summary"]) == ["linear shapes", "moe shapes", "moe shapes, skewed"]
    assert results["summary"]["moe shapes"]["speedup"] == pytest.approx({"a4w4": 1.5, "a16w4": 3})
    assert results["results"][0]["runs"]["a4w4"] == [10, 10]
    assert output.endswith(invoke("bench --from b.json"))
    assert "cut short" not in output and not Path("b.json.partial").exists()


def test_hard_values_are_checked_and_timed_against_normal_ones(use_kernels):
    use_kernels("usual")
    output = invoke("bench 4x64x256 8x64x64x5x3 --hard-values --no-peers --jobs 1")
    assert cells(output, "4x64x256 a4w4") == cells(output, "8x64x64x5x3 a4w4") == ["1.00x"] * 4


def test_a_stopped_run_keeps_its_finished_shapes_and_the_earlier_file(use_kernels, monkeypatch):
    use_kernels("usual")
    call = Worker.call

    def interrupted(worker, function, entry, *args, **options):
        if function is comparison.time_entry and (entry.problem.m, entry.contender) == (2, "nimble"):
            raise KeyboardInterrupt
        return call(worker, function, entry, *args, **options)

    monkeypatch.setattr(Worker, "call", interrupted)
    Path("b.json").write_text("earlier")
    invoke("bench 4x64x256 8x32x64x5x3 --m 1,2,3,4 --jobs 1 --json b.json", 130)
    assert Path("b.json").read_text() == "earlier"

    output = invoke("bench --from b.json.partial --plot b.svg")
    assert "cut short" in output and "Mx64x256" in Path("b.svg").read_text()
    assert cells(output, "1x64x256")[:6] == ["10.00", "30.00", "15.00", "failed", "5.00", "1.50x"]
    # Half a shape's peers would flatter us, and so might a mean of some of the shapes.
    assert cells(output, "2x64x256")[:6] == cells(output, "geomean")[:6] == ["-"] * 6


@pytest.mark.parametrize("kernel", ["skips_k_tail", "crashes"])
def test_our_failure_gets_no_time_and_fails_the_command(use_kernels, kernel):
    use_kernels(kernel)
    output = invoke("bench 4x64x256 --jobs 1", 1)
    assert cells(output, "4x64x256")[:2] == ["failed", "30.00"]
    assert cells(output, "geomean")[0] == "-"


@pytest.fixture
def saved(tmp_path):
    def record(suite, m, n, ours, first, second):
        us = {"a4w4": ours, "cuBLAS": first, "Humming": second, "floor": 1}
        stages = {"a4w4": [{"kernel": "gemm[x]", "start_us": 0, "us": ours}]}
        sizes = {"op": "linear", "m": m, "n": n, "k": 64, "load": "even"}
        return {"suite": suite, **sizes, "us": us, "failures": {}, "routes": {}, "stages": stages}

    records = [record("contest", 1, 32, 2, 4, 100), record("contest", 1, 64, 8, 100, 64)]
    records += [record("sweep", m, 32, m, 2 * m, 3 * m) for m in (1, 4, 16, 64)]
    machine = {"gpu": "GPU $1$", "versions": "v", "repeats": 25, "processes": 1, "missing": {}}
    results = {
        "kind": "bench",
        "version": 1,
        **machine,
        "contenders": [*records[0]["us"]],
        "results": records,
    }
    (tmp_path / "b.json").write_text(json.dumps(results))
    return tmp_path / "b.json"


def test_the_best_peer_is_taken_shape_by_shape(saved):
    summary = report.summarise(report.load_results(saved))["contest"]
    assert summary["us"] == pytest.approx({"a4w4": 4, "cuBLAS": 20, "Humming": 80, "floor": 1})
    assert summary["speedup"] == pytest.approx({"a4w4": 4})


def test_saved_results_are_shown_and_drawn_without_a_gpu(saved):
    picture = saved.with_suffix(".svg")
    assert "gemm[x]" in invoke(f"bench --from {saved} --plot {picture}")
    for text in "sweep: Mx32x64", "geomean", "fp4gemm a4w4", "GPU $1$":
        assert text in picture.read_text()
    assert "sweep" not in invoke(f"bench contest --from {saved}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llm --from b.json", "no suite 'llm'"),
        ("--from other.json", "other.json is not a file that `fp4gemm bench --json` wrote"),
        ("--from b.json --plot b.docx", "must end in .png"),
        ("contets", "did you mean 'contest'?"),
        ("--json .", ". is a folder"),
        ("4x64x64x2x3", "TOP_K is 3"),
    ],
)
def test_bad_input(saved, monkeypatch, arguments, message):
    monkeypatch.chdir(saved.parent)
    Path("other.json").write_text('{"kind": "bench", "version": 1, "results": []}')
    assert message in invoke(f"bench {arguments}", 1)


@pytest.mark.gpu
def test_bench_and_tune_on_a_gpu(tmp_path):
    invoke(f"bench 16x512x1024 8x256x512x5x3 --stages --no-peers --repeats 5 --json {tmp_path}/b.json")
    for record in json.loads((tmp_path / "b.json").read_text())["results"]:
        assert record["us"]["a4w4"] > 0
        assert 1 <= len(record["stages"]["a4w4"]) <= 4
    invoke(f"tune 16x512x1024 --route direct --rounds 0 --table {tmp_path}/t.yaml")
    assert "1 row, no faults" in invoke(f"routes check {tmp_path}/t.yaml")
