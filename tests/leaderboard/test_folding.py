import itertools
import textwrap
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4gemm.tools.leaderboard.folding import fold_preprocessor, fold_python

FACTS = {".bits": 4, ".rotation": None}
KNOWN = [
    "s.bits == 4",
    "bits > 4",
    "not s.rotation",
    "s.rotation is not None and s.rotation > 0",
    "a or bits",
]
CONDITIONS = st.sampled_from([*KNOWN, "a", "b", "a and bits == 4", "b and bits == 8", "changed == 4"])


def test_the_branch_taken_keeps_its_comments_and_the_others_go():
    before = """
        def f(s, a):
            # Only the condition needs this.
            bits: int = s.bits
            # Why we rotate.
            if s.rotation:
                a = rotate(a)
            if bits == 16:
                # Wide.
                a += 1
            elif bits == 4:
                # Narrow, ± 1.
                a += len("±") if s.rotation is None else wide(a)  # here
            else:
                a += 3
            if not s.rotation:
                return a
            return unrotate(a)
    """
    after = """
        def f(s, a):
            # Narrow, ± 1.
            a += len("±")  # here
            return a
    """
    assert fold_python(textwrap.dedent(before), FACTS) == textwrap.dedent(after)


def branches(blocks):
    def text(tests, bodies, has_else):
        heads = [f"{'elif' if i else 'if'} {test}:" for i, test in enumerate(tests)] + ["else:"] * has_else
        return "".join(
            f"{head}\n{textwrap.indent(body, '    ')}" for head, body in zip(heads, bodies, strict=False)
        )

    body = st.lists(blocks, min_size=1, max_size=2).map("".join)
    return st.builds(
        text,
        st.lists(CONDITIONS, min_size=1, max_size=3),
        st.lists(body, min_size=4, max_size=4),
        st.booleans(),
    )


STATEMENTS = st.one_of(
    st.integers(0, 99).map(lambda i: f"# Step {i}.\nseen.append({i})\n"),
    CONDITIONS.map(lambda test: f"seen.append(-1 if {test} else -2)\n"),
    st.sampled_from(["return seen\n", "changed = 8\n"]),
)


@settings(max_examples=40)
@given(branches(STATEMENTS | branches(STATEMENTS)))
def test_folded_code_does_what_the_original_does(block):
    body = f"bits = s.bits\nchanged = s.bits\nseen = []\n{block}return seen\n"
    source = f"def f(s, a, b):\n{textwrap.indent(body, '    ')}"
    original, folded, text = {}, {}, fold_python(source, FACTS)
    exec(source, original)
    exec(text, folded)
    assert not any(f"if {test}:" in text for test in KNOWN)
    for flags in itertools.product((False, True), repeat=2):
        spec = SimpleNamespace(bits=4, rotation=None)
        assert folded["f"](spec, *flags) == original["f"](spec, *flags)


def test_the_preprocessor_decides_only_the_macros_that_it_is_given():
    lines = [
        *(
            "#ifdef AMD  // ours",
            "a",
            "#if ROTATES",
            "#if X",
            "b",
            "#endif",
            "#else",
            "c",
            "#endif",
            "#else",
            "d",
            "#endif",
        ),
        *("#if X", "#ifdef AMD", "e", "#endif", "#else", "f", "#endif"),
    ]
    macros = {"AMD": True, "ROTATES": False}
    assert fold_preprocessor("\n".join(lines), macros).split("\n") == [
        "a",
        "c",
        "#if X",
        "e",
        "#else",
        "f",
        "#endif",
    ]
    with pytest.raises(ValueError, match="#elif X"):
        fold_preprocessor("#if AMD\n#elif X\n#endif", macros)
