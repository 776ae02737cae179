"""Files that each release wrote open whole, and give the values that they gave it."""

import shutil
from dataclasses import replace

import peft
import pytest
import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp4gemm
import fp4gemm.nn
from fp4gemm.routing.router import routes_for
from fp4gemm.routing.table.checks import row_problems
from fp4gemm.routing.table.edit import save_row
from fp4gemm.routing.table.files import read_rows
from tests.nn.tiny_models import typical_error
from tests.support import DATA

FIRST, SECOND = DATA / "releases" / "756e4aa", DATA / "releases" / "256827b"
EXPECTED = {release: torch.load(release / "expected.pt") for release in (FIRST, SECOND)}


def each_file(first, second):
    files = [*(FIRST / name for name in first), *(SECOND / name for name in second)]
    return pytest.mark.parametrize("path", files, ids=lambda path: f"{path.parent.name}-{path.name}")


def expected_of(path):
    return EXPECTED[path.parent][path.stem]


each_table = each_file(["routes.yaml", "overlay.yaml"], ["routes.yaml", "overlay.yaml"])


def assert_as_the_release(result, expected):
    """Another CPU may add in another order, which moves the odd value by one place of bf16."""
    torch.testing.assert_close(result, expected, rtol=2**-7, atol=2**-7 * expected.abs().mean().item())


def logits(model, tokens):
    """torch's fused attention rounds differently on AVX2 and AVX-512, and later layers magnify that."""
    with sdpa_kernel(SDPBackend.MATH):
        return model(tokens).logits


@each_table
def test_each_row_of_a_table_routes_with_its_options(path, monkeypatch):
    table = yaml.safe_load(path.read_text())
    machines = table.pop("machines", {})
    written = [
        row for arch, ops in table.items() if arch != "version" for rows in ops.values() for row in rows
    ]
    monkeypatch.setenv("FP4GEMM_ROUTES", str(path))
    for row, fields in zip(read_rows(path), written, strict=True):
        fields |= machines.get(fields.get("machine"), {})
        assert row.measurement == {key: fields[key] for key in ("us", "gpu", "versions") if key in fields}
        for problem in row_problems(row):
            choice = fp4gemm.resolve(problem, row.arch)
            route = next(each for each in routes_for(row.op, row.arch) if each.name == fields["route"])
            assert choice.route == route.name
            assert choice.config.items() >= route.upgrade(fields["config"]).items()


@each_table
def test_a_table_takes_a_new_row_and_keeps_its_old_lines(path, tmp_path):
    copy = shutil.copy(path, tmp_path / path.name)
    old = read_rows(copy)
    new = replace(old[-1], sizes=old[-1].sizes | {"m": (777, 777)})
    save_row(copy, new)
    rows = [replace(row, origin="") for row in read_rows(copy)]
    rows.remove(replace(new, origin=""))
    assert rows == [replace(row, origin="") for row in old]
    assert set(path.read_text().splitlines()) - set(copy.read_text().splitlines()) <= {"version: 1"}


def test_weights():
    weights = torch.load(FIRST / "weights.pt")
    assert [(w.layout, w.prepared) for w in weights.values()] == [
        ("plain", False),
        ("aiter", False),
        ("plain", True),  # Hopper's layout is private, and is saved as plain bytes.
        ("plain", True),
    ]
    for w in weights.values():
        assert all(map(torch.equal, w.to_packed(), EXPECTED[FIRST]["packed"]))


def test_rotated_weights():
    weights = torch.load(SECOND / "weights.pt")
    assert [(w.rotation, w.prepared) for w in weights.values()] == [(32, False), (32, True)]
    for w in weights.values():
        assert all(map(torch.equal, w.with_layout("plain").to_packed(), EXPECTED[SECOND]["packed"]))


@each_file(["linear.pt", "experts.pt", "sequential.pt"], ["linear.pt"])
def test_a_pickled_module_and_its_state(path):
    module, (inputs, expected) = torch.load(path, weights_only=False), expected_of(path)
    assert_as_the_release(module(*inputs), expected)
    assert "w4" in repr(module)
    module.load_state_dict({key: torch.zeros_like(value) for key, value in module.state_dict().items()})
    assert not module(*inputs).any()
    module.load_state_dict(torch.load(path.with_stem(f"{path.stem}-state")))
    assert_as_the_release(module.to("cpu")(*inputs), expected)


@each_file(["linear.pt2", "experts.pt2"], ["linear.pt2"])
def test_an_exported_program(path):
    program, (inputs, expected) = torch.export.load(path), expected_of(path)
    assert "torch.ops.fp4gemm." in program.graph_module.code
    assert_as_the_release(program.module()(*inputs), expected)


@each_file(
    ["compressed-tensors", "compressed-tensors-a4w4", "quark", "gpt-oss", "model.pt", "loaded-model.pt"],
    ["rotated", "llama", "gpt-oss", "rotated-model.pt", "prepared-model.pt", "quantized-on-load-model.pt"],
)
def test_a_checkpoint_or_a_pickled_model_runs_and_saves_again(path, tmp_path):
    tokens, expected = expected_of(path)
    model = fp4gemm.nn.load(path) if path.is_dir() else torch.load(path, weights_only=False)
    assert_as_the_release(logits(model, tokens), expected)
    fp4gemm.nn.save(model, tmp_path)
    assert_as_the_release(logits(fp4gemm.nn.load(tmp_path), tokens), expected)


@each_file(["model.pt", "loaded-model.pt"], ["rotated-model.pt", "quantized-on-load-model.pt"])
def test_a_pickled_model_gains_its_quantiser_as_the_changelog_says(path):
    model, (tokens, _) = torch.load(path, weights_only=False), expected_of(path)
    for layer in model.modules():
        if hasattr(layer, "precision"):
            layer.precision = "a16w4"
    expected = logits(model, tokens)
    assert typical_error(logits(fp4gemm.nn.convert(model, exclude="*").dequantize(), tokens), expected) < 0.03
    assert not any(hasattr(layer, "precision") for layer in model.modules())


def test_a_rotated_models_state():
    model, (tokens, expected) = fp4gemm.nn.load(SECOND / "rotated"), EXPECTED[SECOND]["rotated"]
    model.load_state_dict({key: torch.zeros_like(value) for key, value in model.state_dict().items()})
    assert not logits(model, tokens).any()
    model.load_state_dict(torch.load(SECOND / "rotated-state.pt"))
    assert_as_the_release(logits(model, tokens), expected)


def test_a_lora_adapter():
    base, (tokens, expected) = fp4gemm.nn.load(SECOND / "llama"), EXPECTED[SECOND]["adapter"]
    assert not torch.allclose(logits(base, tokens), expected, atol=0.1)
    model = peft.PeftModel.from_pretrained(base, SECOND / "adapter")
    assert_as_the_release(logits(model, tokens), expected)


def test_a_pickled_model_with_its_adapter():
    model = torch.load(SECOND / "lora-model.pt", weights_only=False)
    tokens, expected = EXPECTED[SECOND]["adapter"]
    assert_as_the_release(logits(model, tokens), expected)
