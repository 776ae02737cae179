import pytest
import torch

import fp4gemm
from fp4gemm.routing.table.files import LARGEST_TABLE, parse_rows, read_rows
from fp4gemm.routing.table.format import TableError
from fp4gemm.routing.table.writing import row_lines
from tests.cli.invoke import invoke

SHAPE = "m: [1, 16], n: 256, k: 512"
GOOD = f"{SHAPE}, route: direct"
TUNED = f"{GOOD}, config: {{block_m: 16, non_temporal: true}}"
CLEAN = f"# Café.\nversion: 1\ngfx950:\n  linear:\n    - {{{TUNED}}}\n"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"{GOOD}, confg: {{}}", "unknown key 'confg'; did you mean 'config'?"),
        (f"{GOOD}, experts: 8", "unknown key 'experts'"),
        (f"{GOOD}, n: 128", "repeated key 'n'"),
        (f"{GOOD}, config: {{block_m: 16, block_m: 32}}", "repeated key 'block_m'"),
        (f"{SHAPE}, route: splitk", "route 'splitk'; did you mean 'split_k'?"),
        (f"{SHAPE}, route: two_stage", "unknown gfx950 linear route 'two_stage'"),
        (f"{SHAPE}, route: ", "route must be one number or word"),
        (SHAPE, "lacks route"),
        ("m:4, n: 256, k: 512, route: direct", "write a space after the colon in 'm:4'"),
        ("m: 1-16, n: 256, k: 512, route: direct", "m is '1-16'"),
        ("m: 0, n: 256, k: 512, route: direct", "m is 0"),
        ("m: 4.5, n: 256, k: 512, route: direct", "m is '4.5'"),
        ("m: true, n: 256, k: 512, route: direct", "m is True"),
        ("m: [1, 2, 3], n: 256, k: 512, route: direct", "m is [1, 2, 3]"),
        ("m: [16, 1], n: 256, k: 512, route: direct", "nothing can reach this row"),
        ("m: 1, n: 256, k: [33, 63], route: direct", "unreachable: k must be a multiple of 32"),
        ("m: 1, n: 256, k: 2880, route: hip_asm", "unreachable, as route hip_asm declines it: K is 2880"),
        (f"{SHAPE}, route: hip_asm, precision: a16w4", "unreachable"),
        (f"{SHAPE}, route: hip_asm, layout: plain", "unreachable"),
        (f"{GOOD}, precision: a6w4", "unknown precision 'a6w4'"),
        (f"{GOOD}, source: guessed", "unknown source 'guessed'"),
        (f"{GOOD}, source: measured, us: fast", "us is 'fast'"),
        (f"{GOOD}, machine: h100", "unknown machine 'h100'; known: none"),
        (f"{GOOD}, machine: h100, gpu: H100", "takes its gpu and versions from `machines`"),
        (f"{GOOD}, config: [16]", "config must be made of 'key: value' pairs"),
        (f"{GOOD}, config: {{blok_m: 16}}", "did you mean 'block_m'?"),
        (f"{GOOD}, config: {{block_m: 17}}", "block_m is 17"),
        (f"{GOOD}, config: {{non_temporal: 1}}", "non_temporal is 1"),
        (f"{SHAPE}, route: two_pass, config: {{block_m: 8, lds_stages: 3}}", "cannot take this config"),
        ("m: 1, n: [256, 1024], k: 512, route: hip_asm, config: {tile: 256x256}", "needs a multiple of 256"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(table, row, cause):
    [fault] = invoke(f"routes check {table('m: 99, n: 32, k: 32, route: direct', row)}", 1).splitlines()
    assert fault.startswith("t.yaml:5: ")
    assert cause in fault


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (b"", "1: the file is empty"),
        (b"- 1\n", "1: a route table must be made of"),
        (b"gfx950:\n", "1: 'version: 1' is missing"),
        (b"version: 3\nnew: key\n", "1: version is 3"),
        (b"version: 2\nmachines:\n  a: {gpus: x}\n", "3: unknown key 'gpus'; did you mean 'gpu'?"),
        (b"version: 2\nmachines: [a]\n", "2: machines must be made of"),
        (b"version: 1\ngfx905: {}\n", "2: unknown architecture 'gfx905'; did you mean 'gfx950'?"),
        (b"version: 1\nsm_90:\nsm_90:\n", "3: repeated key 'sm_90'; it was first given on line 2"),
        (b"version: 1\nsm_90:\n  liner: []\n", "3: unknown op 'liner'; did you mean 'linear'?"),
        (b"version: 1\nsm_90:\n  linear:\n    m: 1\n", "4: linear must be a list of rows"),
        (b"version: 1\nsm_90:\n  linear: []\n\tmoe: []\n", "4: this line is indented with a tab"),
        (b"version: 1\nsm_90:\n  linear:\n    - {m: 1\n    - {m: 2}\n", "5: expected ',' or '}'"),
        (b"version: 1\n# caf\xe9\n", "2: this is not UTF-8 text"),
        (b"version: 1\n---\nversion: 1\n", "2: but found another document"),
        pytest.param(b"- " * 500000, "1: nesting depth", id="deep"),
    ],
)
def test_a_bad_file_is_named_by_line_and_cause(text, fault):
    with pytest.raises(TableError) as raised:
        parse_rows(text, "t.yaml")
    assert len(raised.value.faults) == 1
    line, cause = fault.split(": ", 1)
    assert str(raised.value).startswith(f"t.yaml:{line}: ") and cause in str(raised.value)


def test_overlaps_name_both_rows_and_every_fault_is_listed(table):
    path = table(
        GOOD,
        "m: [16, 32], n: [128, 512], k: 512, route: direct",
        "m: 4, n: 256, k: 512, route: direct, layout: plain",
        "m: 4, n: 256, k: 512, route: dirct, precision: a16w4",
        "m: 4, n: 256, k: 1024, route: direct, layout: plain",
        "m: 4, n: 256, k: 1024, route: direct, layout: aiter",
    )
    assert invoke(f"routes check {path}", 1).splitlines() == [
        "t.yaml:5: this row overlaps the row at t.yaml:4 (m=16 n=256 k=512)",
        "t.yaml:6: this row is unreachable, as it wholly overlaps the row at t.yaml:4 (m=4 n=256 k=512)",
        "t.yaml:7: unknown gfx950 linear route 'dirct'; did you mean 'direct'?",
    ]


def test_dead_row_more_tokens_than_a_chunk_holds(table):
    path = table("m: 20000, n: 256, k: 512, experts: 8, top_k: 2, route: two_stage", op="moe")
    assert "unreachable: moe routes at most 8192 tokens" in invoke(f"routes check {path}", 1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "  \n\n").encode(),
        CLEAN.replace("\n", "\t\n").encode(),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace("16]", "016]").replace("direct", '"direct"').replace("true", "True").encode(),
        f"---\n{CLEAN}...\n".encode(),
    ],
    ids=[
        "bom",
        "utf-16",
        "crlf",
        "cr",
        "unended",
        "spaces",
        "tabs-after",
        "tabs-before",
        "spelling",
        "markers",
    ],
)
def test_a_table_as_editors_save_it_gives_the_same_row(content):
    assert [row_lines(row, {}, 200) for row in parse_rows(content, "t")] == [
        [f"{{{TUNED}, source: estimated}}"]
    ]


def test_a_huge_file_is_refused(tmp_path):
    (tmp_path / "t.yaml").write_bytes(b"#" * (LARGEST_TABLE + 1))
    with pytest.raises(ValueError, match="at most 1,048,576 bytes"):
        read_rows(tmp_path / "t.yaml")


@pytest.mark.parametrize(
    ("name", "message"), [("t.yaml", "t.yaml:4: unknown"), ("gone.yaml", "cannot be read")]
)
def test_a_broken_overlay_stops_every_call(table, monkeypatch, name, message):
    table(f"{SHAPE}, route: dirct")
    monkeypatch.setenv("FP4GEMM_ROUTES", name)
    x = torch.ones(1, 32, dtype=torch.bfloat16)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            fp4gemm.linear(x, fp4gemm.quantize(x))
    assert name in invoke("routes check", 1)


def test_an_overlay_wins_over_the_shipped_table(table, monkeypatch):
    problem = fp4gemm.LinearProblem(16, 2112, 7168, layout="aiter")
    assert fp4gemm.resolve(problem, "gfx950").route == "split_k"
    monkeypatch.setenv(
        "FP4GEMM_ROUTES", str(table("m: 16, n: 2112, k: 7168, route: direct, config: {block_n: 32}"))
    )
    choice = fp4gemm.resolve(problem, "gfx950")
    assert (choice.route, choice.config["block_n"]) == ("direct", 32)
    assert fp4gemm.resolve(problem, "gfx950", route="direct") == choice
    assert fp4gemm.resolve(problem, "gfx950", route=fp4gemm.Choice("direct")) != choice


@pytest.mark.sim
def test_simulate_runs_each_row_and_catches_a_wrong_kernel(table, monkeypatch):
    path = table("m: [1, 8], n: 2880, k: 512, route: direct")
    assert "t.yaml:4: direct is right on 1x2880x512, 8x2880x512" in invoke(f"routes check {path} --simulate")
    linear = fp4gemm.linear
    monkeypatch.setattr(fp4gemm, "linear", lambda x, *rest, **options: linear(x.roll(1, 0), *rest, **options))
    assert "t.yaml:4: direct fails on 8x2880x512" in invoke(f"routes check {path} --simulate", 1)

    def wrong_past_column_512(x, w, **options):
        return linear(x, w, **options).index_fill(1, torch.arange(512, max(512, w.shape[0])), 0)

    monkeypatch.setattr(fp4gemm, "linear", wrong_past_column_512)
    assert "direct fails on 1x2880x512" in invoke(f"routes check {path} --simulate", 1)
    assert "1x320x512 (cut down from 1x2880x512)" in invoke(f"routes check {path} --quick")
