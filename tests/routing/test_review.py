"""`routes explain` and `routes diff`."""

import importlib.util
import json

import pytest

import fp4gemm
from fp4gemm.routing.table.files import SHIPPED_TABLE
from tests.cli.invoke import invoke


def explain(arguments):
    return json.loads(invoke(f"routes explain {arguments} --json --no-kernels"))


def test_explain_gives_the_rows_file_and_line():
    answer = explain("16 2112 7168 --arch gfx950")
    assert (answer["route"], answer["row"]["file"]) == ("split_k", str(SHIPPED_TABLE))
    assert (
        "n: 2112, k: 7168, route: split_k"
        in SHIPPED_TABLE.read_text().splitlines()[answer["row"]["line"] - 1]
    )
    others = [other["route"] for other in answer["other_routes"]]
    assert others == ["direct", "two_pass", "hip_asm", "blas", "torch"]


@pytest.mark.parametrize(
    ("option", "reason"),
    [("--bias", "bias is given"), ("--no-aiter", "absent"), ("--dtype fp16", "float16")],
)
def test_explain_says_why_a_row_and_its_route_lost(option, reason, table, monkeypatch):
    monkeypatch.setenv("FP4GEMM_ROUTES", str(table("m: 4096, n: 3072, k: 1536, route: hip_asm")))
    assert explain("4096 3072 1536 --arch gfx950")["route"] == "hip_asm"
    answer = explain(f"4096 3072 1536 --arch gfx950 {option}")
    assert answer["row"] is None and answer["route"] != answer["passed_rows"][0]["route"] == "hip_asm"
    assert reason in next(other["why"] for other in answer["other_routes"] if other["route"] == "hip_asm")


def test_explain_shows_an_overlay_hiding_a_shipped_row_and_rows_for_other_m(table, monkeypatch):
    monkeypatch.setenv("FP4GEMM_ROUTES", str(table("m: 16, n: 2112, k: 7168, route: direct")))
    text = invoke("routes explain 16 2112 7168 --arch gfx950 --no-kernels")
    assert "chosen by: the row at t.yaml:4 (m=16); estimated" in text
    assert "the row at t.yaml:4 comes first" in text
    assert "a row for other M: t.yaml:4" in invoke("routes explain 99 2112 7168 --arch gfx950 --no-kernels")


@pytest.mark.parametrize("arch", ["gfx950", "sm_90", "sm_80", "cpu"])
@pytest.mark.parametrize("tokens", [16, 100000])
def test_explain_agrees_with_the_router_on_moe(arch, tokens):
    answer = explain(f"{tokens} 256 7168 --experts 257 --top-k 9 --arch {arch}")
    problem = fp4gemm.MoeProblem(min(tokens, 8192), 256, 7168, 257, 9, layout=answer["layout"])
    assert fp4gemm.Choice(answer["route"], answer["config"], answer["form"]) == fp4gemm.resolve(problem, arch)


@pytest.mark.sim
def test_explain_shows_what_gfx950_kernels_compile_to():
    answer = json.loads(invoke("routes explain 64 7168 2048 --arch gfx950 --json"))
    [kernel], config = answer["kernels"], answer["config"]
    assert kernel["workgroups"] == 64 // config["block_m"] * 7168 // config["block_n"]
    assert 0 < kernel["vgprs"] <= 512 and kernel["spills"] == 0
    assert 0 < kernel["k_loop"]["mfma"] <= kernel["whole_kernel"]["mfma"]
    assert f"{kernel['workgroups']} workgroups" in invoke("routes explain 64 7168 2048 --arch gfx950")
    moe = invoke("routes explain 16 256 7168 --experts 257 --top-k 9 --arch gfx950")
    assert 2 <= moe.count("VGPRs") <= 4


def test_explain_says_plainly_when_triton_is_missing(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    text = invoke("routes explain 4 2880 512 --arch gfx950")
    assert "route: direct" in text and "kernels not shown: the gfx950 simulator needs Triton" in text


def test_explain_refuses_an_unknown_architecture():
    assert (
        invoke("routes explain 4 64 64 --arch sm90", 1)
        == "error: unknown architecture 'sm90'; did you mean 'sm_90'?\n"
    )


def test_diff_shows_both_sides_of_each_change(table):
    same = "m: 1, n: 64, k: 64, route: direct"
    old = table(same, "m: [1, 16], n: 256, k: 512, route: direct, config: {block_n: 256}", name="old.yaml")
    new = table(
        "m: [9, 32], n: 256, k: 512, route: split_k, config: {splits: 2}", f"{same}, source: published"
    )
    lines = invoke(f"routes diff {old} {new} --estimates 0").splitlines()
    assert lines[:3] == [
        "3 ranges of shapes changed",
        "  2 gfx950 linear: direct to split_k",
        "  1 gfx950 linear: direct to another config",
    ]
    sides = {lines[place]: lines[place + 1 : place + 3] for place in range(3, len(lines), 3)}
    assert sides["gfx950 linear a4w4 m=1..8 n=256 k=512"][1].endswith("(the rule)")
    assert sides["gfx950 linear a4w4 m=9..16 n=256 k=512"] == [
        "  - direct {block_n: 256} (old.yaml:5, estimated)",
        "  + split_k {splits: 2} (t.yaml:4, estimated)",
    ]
    assert invoke(f"routes diff {new} {new}") == "no shape changes its route or config\n"


def test_a_long_diff_counts_the_rows_that_change_nothing_and_starts_with_the_worst(table):
    idle = [f"m: {m}, n: 8192, k: 8192, route: hip_asm" for m in range(4000, 4100)]
    mild = [f"m: {m}, n: 8192, k: 8192, route: hip_asm, config: {{tile: 128x256}}" for m in range(2000, 2030)]
    worst = "m: 16, n: 8192, k: 28672, route: hip_asm, config: {tile: 256x256}"
    command = f"routes diff {table(name='old.yaml')} {table(*idle, *mild, worst)} --estimates 0"
    lines = invoke(command).splitlines()
    assert lines[0] == "31 ranges of shapes changed; 100 more gain or lose a row, and run as they did"
    assert (
        lines[3] == "gfx950 linear a4w4 m=16 n=8192 k=28672" and lines[-1] == "and 11 more; --all lists them"
    )
    assert invoke(f"{command} --all").count("\n  + ") == 31


def test_diff_of_overlays_falls_back_on_shipped_rows_and_tells_layouts_apart(table):
    old, new = table(name="old.yaml"), table("m: 16, n: 2112, k: 7168, route: direct, layout: plain")
    [change] = json.loads(invoke(f"routes diff {old} {new} --overlay --json --estimates 0"))
    assert (change["layout"], change["m"]) == ("plain", [16, 16])
    assert (change["old"]["route"], change["new"]["row"]) == ("split_k", "t.yaml:4")
    assert change["old"]["row"].startswith(str(SHIPPED_TABLE))
