"""Long and self-multiplying tables. Work is counted in function calls, which no busy machine can change."""

import cProfile
import pstats

import pytest

from fp4gemm.backends.gfx950 import shortlist
from fp4gemm.routing.table import diff
from fp4gemm.routing.table.edit import with_row
from fp4gemm.routing.table.files import parse_rows
from fp4gemm.routing.table.format import MOST_FAULTS, TableError
from fp4gemm.routing.table.row import Row
from tests.cli.invoke import invoke

EVERYTHING = Row("gfx950", "linear", dict.fromkeys("mnk", (1, 1 << 20)), "split_k")
# Ways for row i to differ from the others.
FAMILIES = {
    "n": lambda i: f"m: [1, 16], n: {i + 1}, k: 32",
    "k": lambda i: f"m: 1, n: 64, k: {32 * i + 32}",
    "grid": lambda i: f"m: {i % 7 + 1}, n: {i // 7 % 5 + 1}, k: {32 * (i // 35) + 32}",
    "nested": lambda i: f"m: [1, {i * 37 % 1009 + 1}], n: [{i * 53 % 1013 + 1}, 2000], k: {32 * i + 32}",
    "layouts": lambda i: f"m: 1, n: {i // 2 + 1}, k: 32, layout: {('plain', 'aiter')[i % 2]}",
}


def table_text(sizes):
    rows = "".join(f"    - {{{each}, route: direct}}\n" for each in sizes)
    return f"version: 1\ngfx950:\n  linear:\n{rows}".encode()


def calls_in(work):
    shortlist._ranked.cache_clear()  # or the short table would find its shapes already ranked
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def check(content):
    parse_rows(content, "t")


def diff_with_a_wide_row(content):
    rows = parse_rows(content, "t", check=False)
    assert len(diff.changes([EVERYTHING], rows[::-1])) >= len(rows)


def cover_every_row(content):
    assert with_row(content, "t", EVERYTHING).count(b"route") == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("work", [check, diff_with_a_wide_row, cover_every_row])
def test_work_grows_about_as_the_rows_do(work, family):
    short, long = (table_text(map(FAMILIES[family], range(count))) for count in (30, 300))
    assert calls_in(lambda: work(long)) < 16 * calls_in(lambda: work(short))


def refusal(content):
    with pytest.raises(TableError) as raised:
        parse_rows(content, "t")
    return str(raised.value)


ROW = "{m: 1, n: 32, k: 32, route: direct}"
SECTIONS = "".join(f"gfx{1000 + i}: {{linear: *rows}}\n" for i in range(1000))


@pytest.mark.parametrize(
    "text",
    [
        f"version: 1\ncpu: {{linear: &rows [&row {ROW}{', *row' * 5000}]}}\n{SECTIONS}",
        f"version: 1\ncpu: {{linear: [&word {'x' * 100000}{', *word' * 1000}]}}",
        "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
        "version: 1\ncpu: &loop {linear: *loop}",
    ],
    ids=["sections", "long-word", "doubling", "loop"],
)
def test_aliases_that_multiply_are_refused_before_any_row_is_read(text):
    message = refusal(text.encode())
    assert "at most 4,000,000 characters" in message and len(message) < 200
    assert calls_in(lambda: refusal(text.encode())) < 5 * len(text)


@pytest.mark.parametrize(
    "content",
    [
        b"version: 1\ncpu: {linear: [" + b"1, " * 20000 + b"]}",
        table_text(["m: 1, n: 32, k: 32"] * 500),
        table_text([f"m: 1, n: 32, k: {'x' * 100000}"]),
        table_text([f"m: 1, n: 32, k: [{'1, ' * 20000}]"]),
        table_text([f"m: 1, n: 32, k: 32, config: {{block_m: {'x' * 100000}}}"]),
        b"version: 1\ncpu: *" + b"x" * 100000,
    ],
    ids=["bad-rows", "overlaps", "long-size", "long-range", "long-option", "long-alias"],
)
def test_a_refusal_is_short(content):
    lines = refusal(content).splitlines()
    assert max(map(len, lines)) < 500
    assert len(lines) == 1 or lines[MOST_FAULTS:] == ["and more faults, which are not listed"]


def test_diff_refuses_rows_that_cross_too_often(monkeypatch):
    monkeypatch.setattr(diff, "MOST_OVERLAPS", 99)
    across, down = (
        parse_rows(table_text(f"{a}: {i + 1}, {b}: [1, 10], k: 32" for i in range(10)), "t")
        for a, b in ("mn", "nm")
    )
    with pytest.raises(ValueError, match="at most 99 pairs"):
        diff.changes(across, down)


def test_explain_shows_only_the_nearest_rows_for_other_m(table, monkeypatch):
    monkeypatch.setenv(
        "FP4GEMM_ROUTES", str(table(*(f"m: {m}, n: 32, k: 32, route: direct" for m in range(1, 101))))
    )
    text = invoke("routes explain 101 32 32 --arch gfx950 --no-kernels")
    assert text.count("a row for other M") == 8 and "(m=100)" in text and "and 92 more" in text
