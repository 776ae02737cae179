"""Files that release 756e4aa wrote open whole, and give the values that they gave it."""

import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp4gemm
import fp4gemm.nn
from fp4gemm.routing.table.checks import row_problems
from fp4gemm.routing.table.edit import save_row
from fp4gemm.routing.table.files import read_rows
from tests.support import DATA

RELEASE = DATA / "release"
EXPECTED = torch.load(RELEASE / "expected.pt")


def assert_as_the_release(result, expected):
    """Another CPU may add in another order, which moves the odd value by one place of bf16."""
    torch.testing.assert_close(result, expected, rtol=2**-7, atol=2**-7 * expected.abs().mean().item())


def logits(model, tokens):
    """torch's fused attention rounds differently on AVX2 and AVX-512, and later layers magnify that."""
    with sdpa_kernel(SDPBackend.MATH):
        return model(tokens).logits


@pytest.mark.parametrize("name", ["routes.yaml", "overlay.yaml"])
def test_each_row_of_a_table_routes_with_its_options(name, monkeypatch):
    sections = yaml.safe_load((RELEASE / name).read_text())
    written = [
        row for arch, ops in sections.items() if arch != "version" for rows in ops.values() for row in rows
    ]
    monkeypatch.setenv("FP4GEMM_ROUTES", str(RELEASE / name))
    for row, fields in zip(read_rows(RELEASE / name), written, strict=True):
        assert row.measurement == {key: fields[key] for key in ("us", "gpu", "versions") if key in fields}
        for problem in row_problems(row):
            choice = fp4gemm.resolve(problem, row.arch)
            assert choice.route == fields["route"] and choice.config.items() >= fields["config"].items()


@pytest.mark.parametrize("name", ["routes.yaml", "overlay.yaml"])
def test_a_table_takes_a_new_row_and_keeps_its_old_lines(name, tmp_path):
    path = shutil.copy(RELEASE / name, tmp_path / name)
    old = read_rows(path)
    new = replace(old[-1], sizes=old[-1].sizes | {"m": (777, 777)})
    save_row(path, new)
    assert [replace(row, origin="") for row in read_rows(path)] == [
        replace(row, origin="") for row in (*old, new)
    ]
    assert set((RELEASE / name).read_text().splitlines()) - set(path.read_text().splitlines()) == {
        "version: 1"
    }


def test_weights():
    weights = torch.load(RELEASE / "weights.pt")
    assert [(w.layout, w.prepared) for w in weights.values()] == [
        ("plain", False),
        ("aiter", False),
        ("plain", True),  # Hopper's layout is private, and is saved as plain bytes.
        ("plain", True),
    ]
    for w in weights.values():
        assert all(map(torch.equal, w.to_packed(), EXPECTED["packed"]))


@pytest.mark.parametrize("name", ["linear", "experts", "sequential"])
def test_a_pickled_module_and_its_state(name):
    module, (inputs, expected) = torch.load(RELEASE / f"{name}.pt", weights_only=False), EXPECTED[name]
    assert_as_the_release(module(*inputs), expected)
    assert "a4w4" in repr(module) or "a16w4" in repr(module)
    module.load_state_dict({key: torch.zeros_like(value) for key, value in module.state_dict().items()})
    assert not module(*inputs).any()
    module.load_state_dict(torch.load(RELEASE / f"{name}-state.pt"))
    assert_as_the_release(module.to("cpu")(*inputs), expected)


@pytest.mark.parametrize("name", ["linear", "experts"])
def test_an_exported_program(name):
    program, (inputs, expected) = torch.export.load(RELEASE / f"{name}.pt2"), EXPECTED[name]
    assert "torch.ops.fp4gemm." in program.graph_module.code
    assert_as_the_release(program.module()(*inputs), expected)


@pytest.mark.parametrize(
    "name", ["compressed-tensors", "compressed-tensors-a4w4", "quark", "gpt-oss", "model", "loaded-model"]
)
def test_a_checkpoint_or_a_pickled_model_runs_and_saves_again(name, tmp_path):
    is_folder, (tokens, expected) = (RELEASE / name).is_dir(), EXPECTED[name]
    model = (
        fp4gemm.nn.load(RELEASE / name)
        if is_folder
        else torch.load(RELEASE / f"{name}.pt", weights_only=False)
    )
    assert_as_the_release(logits(model, tokens), expected)
    fp4gemm.nn.save(model, tmp_path)
    assert_as_the_release(logits(fp4gemm.nn.load(tmp_path), tokens), expected)
