import textwrap

import pytest

from fp4gemm.tools.leaderboard.joiner import JoinError, join_modules, names_defined


@pytest.fixture
def join(tmp_path):
    def join(stand_ins=None, facts=None, preamble="", leading=(), **modules):
        package = tmp_path / "lib"
        package.mkdir()
        for name, source in modules.items():
            (package / f"{name}.py").write_text(textwrap.dedent(source), encoding="utf-8")
        return join_modules(
            package,
            "lib.main",
            "entry",
            stand_ins or {},
            facts=facts or {},
            preamble=preamble,
            leading=leading,
        )

    return join


def entry_of(script):
    names = {}
    exec(script, names)
    return names["entry"]


def test_keeps_what_is_reached_with_its_comments_and_nothing_else(join):
    script = join(
        main="""
            import json
            from lib.absent import never_used
            from lib.parts import DOUBLED, cached_root

            def entry(unused):
                return cached_root(DOUBLED[1]) + unused
        """,
        parts='''
            """Small parts."""
            import functools
            from math import cos, sqrt

            # Two of them, ± nothing.
            SIZES = (1, 8)  # at the line's end
            DOUBLED = [2 * unused for unused in SIZES]

            # Goes with its function.
            def unused():
                return cos(0)

            @functools.cache
            def cached_root(x):
                # Inside.
                return sqrt(x)
        ''',
    )
    assert entry_of(script)(1) == 5
    for kept in ("# Two of them, ± nothing.", "# at the line's end", "# Inside."):
        assert kept in script
    for dropped in ("json", "cos", "def unused", "Goes with", "from lib"):
        assert dropped not in script
    assert script.startswith("import functools\nfrom math import sqrt\n")


def test_follows_defaults_annotations_bases_and_later_changes(join):
    script = join(
        main="""
            from lib.middle import Base, DEFAULT, Hint, TABLE

            class entry(Base):
                def read(self, key: Hint = DEFAULT):
                    return TABLE[key] + self.extra
        """,
        middle="from lib.parts import Base, DEFAULT, Hint, TABLE",
        parts="""
            Hint, DEFAULT = str, "a"
            TABLE = {}
            TABLE["a"] = 3
            class Base:
                extra = 4
        """,
    )
    assert entry_of(script)().read() == 7


def test_a_late_import_is_followed_and_dropped(join):
    script = join(main="def entry():\n    from lib.parts import part\n\n    return part", parts="part = 7")
    assert entry_of(script)() == 7
    assert "import" not in script


def test_the_preamble_comes_first_and_then_what_leads_with_all_that_it_reads(join):
    script = join(
        preamble="ROWS = 5",
        leading=[lambda node: names_defined(node) == ["kernel"]],
        main="from lib.parts import host, kernel\nROWS = 0\ndef entry():\n    return host + kernel() + ROWS",
        sizes="TILE = 10",
        parts='"""Small parts."""\nfrom lib.sizes import TILE\nhost = 1\ndef kernel(x=TILE):\n    return x',
    )
    assert entry_of(script)() == 16
    places = [
        script.index(text) for text in ("ROWS = 5", "TILE = 10", "# Small parts.", "def kernel", "host = 1")
    ]
    assert places == sorted(places)


def test_what_only_a_dead_branch_uses_is_left_out(join):
    script = join(
        facts={"ROTATES": False},
        main="from lib.parts import rotate\ndef entry():\n    return rotate() if ROTATES else 3",
        parts="def rotate(): pass",
    )
    assert entry_of(script)() == 3 and "rotate" not in script


def test_a_stand_in_takes_the_place_of_what_it_replaces(join):
    script = join(
        {"lib.parts": "STEP = 1\nclass Rule:\n    size = STEP"},
        main="from lib.parts import DEFAULT\nentry = DEFAULT.size",
        parts="class Rule:\n    size = 2\nDEFAULT = Rule()",
    )
    assert entry_of(script) == 1


def test_a_stand_in_rebinds_only_its_own_names(join):
    script = join(
        {"lib.files": "from lib.files import END\ndef read():\n    return 'literal'"},
        main="from lib.files import END, read\ndef entry():\n    return read() + END",
        files="import yaml\nEND = '!'\ndef read():\n    return yaml.safe_load('x')",
    )
    assert entry_of(script)() == "literal!"
    assert "yaml" not in script


@pytest.mark.parametrize(
    ("mine", "theirs", "origins"),
    [
        ("pow = 1", "pow = 2", "lib.parts and lib.main"),
        ("from math import pow", "pow = 2", "lib.parts and math"),
        ("from math import pow", "from operator import pow", "operator and math"),
        ("", "pow = 2", "lib.parts and Python's builtins"),
    ],
)
def test_a_name_with_two_meanings_is_refused(join, mine, theirs, origins):
    with pytest.raises(JoinError, match=f"pow comes from both {origins}"):
        join(main=f"from lib.parts import other\n{mine}\nentry = other, pow", parts=f"{theirs}\nother = pow")


@pytest.mark.parametrize(
    "main",
    [
        "from lib.parts import part as piece\nentry = piece",
        "from .parts import part\nentry = part",
        "import lib.parts\nentry = lib.parts.part",
        "from lib.parts import missing\nentry = missing",
        "def entry():\n    from lib.parts import part as piece\n    return piece",
    ],
)
def test_an_import_that_cannot_be_joined_is_refused(join, main):
    with pytest.raises(JoinError, match=r"lib\.main must import"):
        join(main=main, parts="part = 1")
