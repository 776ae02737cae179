import itertools
import os
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4gemm import LinearProblem
from fp4gemm.routing.table.diff import changes
from fp4gemm.routing.table.edit import NEW_TABLE, save_row, with_row
from fp4gemm.routing.table.files import LARGEST_TABLE, parse_rows, read_rows, shipped_rows
from fp4gemm.routing.table.row import Row

NEW = Row("gfx950", "linear", {"m": (4, 4), "n": (64, 64), "k": (64, 64)}, "split_k")
NEW_TEXT = "{m: 4, n: 64, k: 64, route: split_k, source: estimated}"
OTHER = "{m: 1, n: 32, k: 32, route: direct}"


def edited(text, row=NEW):
    return with_row(text.encode(), "t.yaml", row).decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("version: 1  # one", "version: 1  # one\ngfx950:\n  linear:\n    - NEW"),
        (
            "version: 1\ngfx950:  # AMD\nsm_90:\n",
            "version: 1\ngfx950:  # AMD\n  linear:\n    - NEW\nsm_90:\n",
        ),
        (
            "version: 1\ngfx950:\n  linear: []  # none\n",
            "version: 1\ngfx950:\n  linear:  # none\n    - NEW\n",
        ),
        ("version: 1\ngfx950:\n    moe:\n", "version: 1\ngfx950:\n    moe:\n    linear:\n      - NEW\n"),
        (
            "version: 1\ngfx950:\n  linear:\n  - OTHER  # a\n\n# Next.\nsm_90:\n",
            "version: 1\ngfx950:\n  linear:\n  - OTHER  # a\n  - NEW\n\n# Next.\nsm_90:\n",
        ),
        (
            "version: 1\ngfx950:\n  linear:\n    - m: 4  # decode\n      n: 64\n      # Short.\n      k: 64\n"
            "      route: direct  # fused\n    - OTHER\n",
            "version: 1\ngfx950:\n  linear:\n    # decode\n    # Short.\n    - NEW  # fused\n    - OTHER\n",
        ),
        ("version: 1\ngfx950: {linear: [OTHER]}\n", "version: 1\ngfx950: {linear: [OTHER, NEW]}\n"),
        ("{version: 1}", "{version: 1, gfx950: {linear: [NEW]}}"),
        ("{version: 1, gfx950: {linear: []}}", "{version: 1, gfx950: {linear: [NEW]}}"),
        (
            "version: 1\ngfx950:\n\tlinear:\n\t\t- OTHER\n",
            "version: 1\ngfx950:\n\tlinear:\n\t\t- OTHER\n  - NEW\n",
        ),
    ],
)
def test_only_the_row_is_added(before, after):
    assert edited(before.replace("OTHER", OTHER)) == after.replace("OTHER", OTHER).replace("NEW", NEW_TEXT)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_and_line_ends_are_kept(encoding):
    before = f"# µs\r\nversion: 1\r\ngfx950:\r\n  linear:\r\n    - {OTHER}\r\n"
    assert with_row(before.encode(encoding), "t", NEW) == f"{before}    - {NEW_TEXT}\r\n".encode(encoding)


def test_a_gpus_name_stays_text():
    measurement = {"us": 1.5, "gpu": "x}\n- {a: 'b' # c", "versions": "1.10"}
    row = Row(NEW.arch, NEW.op, NEW.sizes, "direct", source="measured", measurement=measurement)
    assert parse_rows(with_row(NEW_TABLE, "t", row), "t")[0].measurement == measurement


def measured(m, gpu="H100 80GB HBM3", versions="torch 2.11"):
    measurement = {"us": 1.5, "gpu": gpu, "versions": versions}
    return replace(NEW, sizes=NEW.sizes | {"m": (m, m)}, source="measured", measurement=measurement)


def test_each_machine_is_named_once():
    text = "version: 1  # one\n"
    for row in measured(1), measured(2, versions="torch 2.12"), measured(3, "MI355X"), measured(4):
        text = edited(text, row)
    rows = (
        f"    - {{m: {m}, n: 64, k: 64, route: split_k, source: measured, us: 1.5, machine: {name}}}\n"
        for m, name in enumerate(["h100", "h100-2", "mi355x", "h100"], 1)
    )
    assert text == (
        "version: 2  # one\nmachines:\n  h100: {gpu: H100 80GB HBM3, versions: torch 2.11}\n"
        "  h100-2: {gpu: H100 80GB HBM3, versions: torch 2.12}\n"
        "  mi355x: {gpu: MI355X, versions: torch 2.11}\n"
        f"gfx950:\n  linear:\n{''.join(rows)}"
    )


@pytest.mark.parametrize(
    "start",
    [
        "version: 1\n",
        "version: 2\nsm_90:\n        moe:\nmachines:\n",
        "sm_90: {moe: [], linear: []}\nversion: 1",
        '{"version": 1}',
        "{version: 2, machines: {mine: {gpu: x}}}",
    ],
)
def test_long_rows_are_written_in_short_lines_and_read_back_the_same(start):
    longest = [
        max((r for r in shipped_rows() if r.op == op), key=lambda r: len(repr(r))) for op in ("linear", "moe")
    ]
    wide = [replace(row, sizes=row.sizes | {"m": (1000, 4000)}, layout="hopper") for row in longest]
    cuts = [replace(row, sizes=row.sizes | {"m": (2000, 2000)}) for row in wide]
    text = start
    for row in *wide, *cuts:
        text = edited(text, row)
    assert max(map(len, text.splitlines())) <= 130
    rows = parse_rows(text.encode(), "t")
    assert len(rows) == 6 and all(row in [replace(r, origin=row.origin) for r in rows] for row in cuts)


def test_a_row_that_would_make_the_table_too_long_to_read_is_refused():
    with pytest.raises(ValueError, match=r"t\.yaml is unchanged.*1,048,576 bytes"):
        edited("version: 1\n#".ljust(LARGEST_TABLE - 10))


def test_an_edit_that_would_change_another_row_is_refused():
    rows = "{m: 4, n: 64, k: 64, route: direct, config: &c {block_m: 16}}", OTHER[:-1] + ", config: *c}"
    with pytest.raises(ValueError, match=r"t\.yaml is unchanged.*by hand.*split_k"):
        edited("version: 1\ngfx950:\n  linear:\n" + "".join(f"    - {row}\n" for row in rows))


def test_saving_is_atomic_and_keeps_links_and_modes(tmp_path, monkeypatch):
    real, link = tmp_path / "real.yaml", tmp_path / "link.yaml"
    real.write_bytes(NEW_TABLE)
    real.chmod(0o640)
    link.symlink_to(real)

    def fail(descriptor):
        raise OSError("disk full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(os, "fsync", fail)
        save_row(link, NEW)
    assert real.read_bytes() == NEW_TABLE
    save_row(link, NEW)
    assert link.is_symlink() and len(read_rows(real)) == 1 and real.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["link.yaml", "real.yaml"]


spans = st.lists(st.integers(1, 4), min_size=2, max_size=2).map(sorted).map(tuple)
rows = st.builds(
    lambda m, n, k, route: Row("gfx950", "linear", {"m": m, "n": n, "k": (32 * k[0], 32 * k[1])}, route),
    spans,
    spans,
    spans,
    st.sampled_from(["direct", "split_k", "two_pass"]),
)
GRID = [LinearProblem(m, n, 32 * k) for m, n, k in itertools.product(range(1, 6), repeat=3)]


def route_in(table, problem):
    return next((row.route for row in table if row.matches(problem, "gfx950")), None)


@settings(max_examples=25)
@given(st.lists(rows, min_size=1, max_size=4))
def test_the_latest_row_wins_and_the_table_stays_sound(added):
    content = NEW_TABLE
    for row in added:
        content = with_row(content, "t", row)
    table = parse_rows(content, "t")
    assert [route_in(table, problem) for problem in GRID] == [
        route_in(added[::-1], problem) for problem in GRID
    ]


@settings(max_examples=50)
@given(st.lists(rows, max_size=3), st.lists(rows, max_size=3))
def test_diff_lists_each_changed_shape_once(old, new):
    found = changes(old, new)
    for problem in GRID:
        before, after = route_in(old, problem), route_in(new, problem)
        listed = [
            (change.old and change.old.route, change.new and change.new.route)
            for change in found
            if Row("gfx950", "linear", change.sizes, "").matches(problem, "gfx950")
        ]
        assert listed == ([] if before == after else [(before, after)])
