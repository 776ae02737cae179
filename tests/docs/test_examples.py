"""The manual's examples run, and its links and commands exist. docs/architecture.md has the convention.

`pytest tests/docs -rs` lists every example that is not run, with its reason.
"""

import os
import shutil
from unittest import mock

import huggingface_hub
import pytest

import fp4gemm
from tests.docs.pages import PAGES, ROOT, anchors_of, examples_of, inline_code_of, links_of
from tests.docs.reading import check_inline, check_python, check_shell
from tests.docs.running import furnish, run_examples

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem.lower())
NOT_RUN = [example for page in PAGES for example in examples_of(page) if example.why_not_run]


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    furnish(folder := tmp_path_factory.mktemp("furnished"))
    return folder


@pytest.fixture
def reader(furnished, tmp_path, monkeypatch):
    """A folder and an environment of a page's own, with no hub and no GPU for the commands that it starts."""
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "reader", symlinks=True))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", PYTHONPATH=str(ROOT)):
        yield
    fp4gemm.reload_routes()


def check_page(page):
    examples = examples_of(page)
    for example in examples:
        assert example.language in ("python", "sh", "yaml", "text", "cpp", "json"), example.place
    run_examples(page, [example for example in examples if not example.why_not_run])


def check_unrun(example):
    {"python": check_python, "sh": check_shell}[example.language](example.code)


@pytest.mark.slow
@each_page
def test_the_examples_run(page, reader):
    check_page(page)


@pytest.mark.parametrize("example", NOT_RUN, ids=lambda example: example.place)
def test_an_example_that_is_not_run_names_only_what_exists(example):
    check_unrun(example)
    pytest.skip(f"{example.place} is checked but not run: {example.why_not_run}")


@each_page
def test_links_and_inline_commands_lead_somewhere(page):
    for link in (link for link in links_of(page) if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link
    for code in inline_code_of(page) if page.stem != "CHANGELOG" else ():  # which names what is gone
        check_inline(code)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "fp4gemm.quantise(torch.ones(1, 32))"),
        ("python", "fp4gemm.quantize(torch.ones(1, 32), rotate=32)"),
        ("python", "from fp4gemm.nn import ColumnWise"),
        ("sh", "fp4gemm routes explian 1 32 32"),
        ("sh", "fp4gemm run 1 32 \\\n  32 --simulated"),
        ("sh", "python examples/gone.py"),
        ("sh", "make gone"),
    ],
)
@pytest.mark.parametrize("mark", ["", "<!-- not run: needs a GPU -->"])
def test_a_broken_example_fails(language, code, mark, reader, tmp_path):
    (page := tmp_path / "page.md").write_text(f"Text.\n\n{mark}\n```{language}\n{code}\n```\n")
    with pytest.raises(Exception, match=r"quantise|rotate|ColumnWise|explian|simulated|gone"):
        check_unrun(*examples_of(page)) if mark else check_page(page)
