import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import fp4gemm
from fp4gemm.cli import app
from tests.nn.tiny_models import logits, tiny


def run(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)])


@pytest.fixture
def source(tmp_path):
    torch.manual_seed(1)
    tiny("gpt_oss").save_pretrained(tmp_path / "my [bf16] model")
    return tmp_path / "my [bf16] model"


@pytest.mark.parametrize(
    "flags, options, method",
    [
        ([], {"exclude": "lm_head"}, "quark"),
        (["--format", "gpt-oss"], {"exclude": ["lm_head", "self_attn"]}, "mxfp4"),
        (
            [
                "--precision",
                "a4w4",
                "--include-head",
                "--exclude",
                "layers.0",
                "--format",
                "compressed-tensors",
            ],
            {"precision": "a4w4", "exclude": "layers.0"},
            "compressed-tensors",
        ),
    ],
)
def test_it_writes_what_the_library_would(source, flags, options, method, tmp_path):
    result = run(source, tmp_path / "a/b", *flags)
    torch.manual_seed(1)
    expected = fp4gemm.nn.convert(tiny("gpt_oss"), **options)
    assert result.exit_code == 0, result.output
    for layer in expected.conversion_report.converted:
        assert f"{layer.error:.2%}  {layer.name}\n" in result.stdout
    assert (
        json.loads((tmp_path / "a/b/config.json").read_text())["quantization_config"]["quant_method"]
        == method
    )
    assert torch.equal(logits(fp4gemm.nn.load(tmp_path / "a/b")), logits(expected))


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--exclude", "lm_haed"], "did you mean 'lm_head'"),
        (["--exclude", "*"], "no layer"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--format", "gpt-oss", "--precision", "a4w4"], "in a16w4"),
    ],
)
def test_bad_options_write_nothing(source, flags, message, tmp_path):
    result = run(source, tmp_path / "out", *flags)
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_it_replaces_a_model_only_when_told_to_and_never_its_source(source, tmp_path):
    out = tmp_path / "out"
    assert run(source, out).exit_code == 0
    assert "--overwrite" in run(source, out).stderr
    assert run(source, out, "--overwrite").exit_code == 0
    assert "own folder" in run(source, source / ".." / source.name, "--overwrite").stderr
    assert "is a file" in run(source, out / "config.json" / "inside").stderr
    assert "already quantised" in run(out, tmp_path / "again").stderr


def test_a_damaged_source_is_named(source, tmp_path):
    weights = source / "model.safetensors"
    save_file(
        {key: value.clone() for key, value in load_file(weights).items() if key != "lm_head.weight"}, weights
    )
    assert "lm_head.weight is missing" in run(source, tmp_path / "out").stderr
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "model.safetensors is truncated" in run(source, tmp_path / "out").stderr
