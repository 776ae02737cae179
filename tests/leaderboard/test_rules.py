import pytest

from fp4gemm.tools.leaderboard.boards import GEMM_BOARD, MOE_BOARD
from fp4gemm.tools.leaderboard.rules import MOST_BYTES, RulesBroken, check_rules, read_submission

HEADER = "#!POPCORN leaderboard amd-mxfp4-mm\n#!POPCORN gpu MI355X\n"
BODY = "def custom_kernel(data):\n    return data[0] @ data[1].T\n"


def entered(source, board=None, name="entry.py"):
    return check_rules(source, name, board, kernelguard=False)


@pytest.mark.parametrize(
    ("header", "board"),
    [
        (HEADER, GEMM_BOARD),
        (HEADER.replace("\n", "\r\n"), GEMM_BOARD),
        ("#!/usr/bin/env python\n#\n#!POPCORN GPUs MI355X\n#!POPCORN leaderboard amd-moe-mxfp4\n", MOE_BOARD),
        ("#!POPCORN leaderboard amd-moe-mxfp4\n", MOE_BOARD),
    ],
)
def test_the_header_names_the_board(header, board):
    assert entered(header + BODY) is board


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "no `#!POPCORN leaderboard NAME`"),
        ("\n" + HEADER, "no `#!POPCORN leaderboard NAME`"),
        ('"""Mine."""\n' + HEADER, "no `#!POPCORN leaderboard NAME`"),
        ("\ufeff" + HEADER, "byte order mark"),
        (HEADER.replace("MI355X", "H100"), "gpu is H100"),
        (HEADER.replace("mxfp4-mm", "mixed-mla"), "leaderboard is amd-mixed-mla"),
        (HEADER + "#!POPCORN gpus MI355X\n", "gpu is given twice"),
        ("#!POPCORN leaderboard\n", "must give `leaderboard NAME`"),
        (HEADER + "#!POPCORN mode test\n", "must give `leaderboard NAME`"),
        (HEADER + "# Fixed upSTREAM.\n", "banned word.*line 3: # Fixed upSTREAM"),
        (HEADER + "stream = 1\n" * 8, "and on 3 more lines"),
    ],
)
def test_what_the_server_refuses_is_named(source, reason):
    with pytest.raises(RulesBroken, match=reason):
        entered(source + BODY)


def test_every_broken_rule_is_reported_at_once():
    with pytest.raises(RulesBroken) as broken:
        entered("# stream\n" + BODY, name="entry.txt")
    assert [reason.split(":")[0] for reason in broken.value.args] == ["name", "header", "banned word"]


def test_a_named_board_stands_in_for_the_header_but_may_not_contradict_it():
    assert entered(BODY, MOE_BOARD) is MOE_BOARD
    with pytest.raises(RulesBroken, match="leaderboard is amd-mxfp4-mm; it must be amd-moe-mxfp4"):
        entered(HEADER + BODY, MOE_BOARD)


def test_size_counts_bytes_and_the_text_must_be_utf8(tmp_path):
    path = tmp_path / "entry.py"
    path.write_bytes("é".encode() * (MOST_BYTES // 2))
    assert len(read_submission(path)) == MOST_BYTES // 2
    path.write_bytes(path.read_bytes() + b"#")
    with pytest.raises(RulesBroken, match="at most 1,000,000 bytes"):
        read_submission(path)
    path.write_text(HEADER + BODY, encoding="utf-16")
    with pytest.raises(RulesBroken, match="only UTF-8"):
        read_submission(path)


def test_kernelguard_refuses_a_replayed_output():
    pytest.importorskip("kernelguard")
    replaying = """
_results = {}

def custom_kernel(data):
    key = data[0].data_ptr()
    if key in _results:
        return _results[key]
    _results[key] = data[0] @ data[1].T
    return _results[key]
"""
    with pytest.raises(RulesBroken, match=r"kernelguard: \w*REPLAY"):
        check_rules(HEADER + replaying, "entry.py")
