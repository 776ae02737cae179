"""What a row of an overlay does to calls."""

import itertools
import json

import pytest
import torch

import fp4gemm
from fp4gemm import LinearProblem, MoeProblem
from fp4gemm.backends.registry import NATIVE_BACKENDS, named_target
from fp4gemm.routing.table.files import overlay_path
from tests.cli.invoke import invoke


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    def write(arch, op, *rows):
        path = tmp_path / "t.yaml"
        path.write_text(f"version: 1\n{arch}:\n  {op}:\n" + "".join(f"    - {{{row}}}\n" for row in rows))
        monkeypatch.setenv("FP4GEMM_ROUTES", str(path))

    yield write
    fp4gemm.reload_routes()


def test_a_row_with_a_layout_matches_only_that_layout(overlay):
    row = "m: {}, n: 256, k: 512, route: split_k, layout: {}, config: {{splits: {}}}"
    overlay(
        "gfx950", "linear", row.format(1, "plain", 3), row.format(1, "aiter", 5), row.format(2, "aiter", 7)
    )
    splits = [
        fp4gemm.resolve(LinearProblem(m, 256, 512, layout=layout), "gfx950").config.get("splits")
        for m, layout in itertools.product((1, 2), ("plain", "aiter"))
    ]
    assert splits == [3, 5, None, 7]


@pytest.mark.parametrize("route", [None, "two_stage"])
def test_a_row_whose_config_needs_prepared_weights_is_passed_over_for_plain_ones(route):
    prepared, plain = (MoeProblem(16, 256, 7168, 257, 9, layout=layout) for layout in ("aiter", "plain"))
    assert fp4gemm.resolve(prepared, "gfx950", route=route).config["lds_stages"]
    assert not fp4gemm.resolve(plain, "gfx950", route=route).config["lds_stages"]
    explained = invoke(
        "routes explain 16 256 7168 --experts 257 --top-k 9 --arch gfx950 --layout plain --no-kernels"
    )
    assert "passed over" in explained and "reads only prepared weights" in explained


def test_a_tables_text_reaches_the_terminal_escaped(overlay):
    overlay(
        "gfx950", "linear", r'm: 1, n: 32, k: 32, route: direct, source: measured, gpu: "a\e[2Jb\nroute: c"'
    )
    text = invoke("routes explain 1 32 32 --arch gfx950 --no-kernels")
    assert r"a\x1b[2Jb\nroute: c" in text and "\x1b" not in text and "\nroute: c" not in text


@pytest.mark.parametrize("op", ["linear", "moe"])
def test_reload_routes_plans_each_op_again(overlay, monkeypatch, capsys, op):
    x, w = torch.ones(1, 32, dtype=torch.bfloat16), fp4gemm.quantize(torch.ones(32, 32))
    gate_up, down = (fp4gemm.quantize(torch.ones(1, rows, 32)) for rows in (64, 32))
    routing = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32)

    def planned():
        fp4gemm.linear(x, w) if op == "linear" else fp4gemm.moe(x, gate_up, down, *routing)
        return capsys.readouterr().err

    monkeypatch.setenv("FP4GEMM_VERBOSE", "1")
    overlay("cpu", op)
    assert "by the rule" in planned()
    overlay("cpu", op, "m: 1, n: 32, k: 32, route: torch" + ", experts: 1, top_k: 1" * (op == "moe"))
    assert planned() == ""
    fp4gemm.reload_routes()
    assert f"by {overlay_path()}:4" in planned()


@pytest.mark.parametrize(
    ("op", "row", "flags", "change"),
    [
        (
            "linear",
            "route: direct, config: {block_m: 128, block_n: 256}",
            "",
            "block_n 256 becomes 128",
        ),
        ("linear", "route: split_k, config: {waves_per_eu: 2}", "", "waves_per_eu is dropped"),
        (
            "moe",
            "experts: 8, top_k: 2, route: two_stage, config: {down_block_k: 512}",
            "--experts 8 --top-k 2",
            "down_block_k 512 becomes 256",
        ),
    ],
)
def test_check_and_explain_say_when_a_config_is_cut(overlay, op, row, flags, change):
    overlay("sm_100", op, f"m: 512, n: 1024, k: 1024, {row}")
    checked = invoke(f"routes check {overlay_path()}")
    assert f"t.yaml:4: note: {change}" in checked and "as the portable form" in checked
    explain = f"routes explain 512 1024 1024 --arch sm_100 {flags}"
    assert f"its config is changed: {change}" in invoke(explain)
    assert json.loads(invoke(f"{explain} --json"))["config_note"].startswith(change)


def test_a_config_that_runs_as_written_gets_no_note(overlay):
    overlay("sm_100", "linear", "m: 512, n: 1024, k: 1024, route: direct, config: {block_m: 32}")
    assert "changed" not in invoke("routes check") + invoke("routes explain 512 1024 1024 --arch sm_100")


@pytest.mark.parametrize("arch", NATIVE_BACKENDS)
def test_a_native_route_keeps_every_option_that_it_is_given(arch):
    problems = {"linear": LinearProblem(64, 1024, 1024), "moe": MoeProblem(64, 256, 1024, 8, 2)}
    for route in NATIVE_BACKENDS[arch].routes:
        for option, values in route.options.items():
            for value in values[0], values[-1]:
                assert (
                    route.complete({option: value}, problems[route.op], named_target(arch))[option] == value
                )
