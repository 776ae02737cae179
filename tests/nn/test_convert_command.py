import json
import resource

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

import fp4gemm
from fp4gemm.cli import app
from fp4gemm.nn.calibration.text import windows_of
from tests.nn.any_model import any_model
from tests.nn.folders import assert_same, edit_tensors, settings
from tests.nn.tiny_models import logits, tiny, typical_error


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


def add_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture
def text(source, tmp_path):
    add_tokenizer(source)
    lines = (" ".join(f"w{index}" for index in line) for line in torch.randint(3, 15, (100, 10)).tolist())
    (tmp_path / "text.txt").write_text("\n".join(lines))
    return tmp_path / "text.txt"


def test_it_calibrates_and_rotates_on_a_text_however_that_was_saved(source, text, tmp_path):
    result = run(source, tmp_path / "clean", "--calibrate", text, "--precision", "a8w4")
    assert result.exit_code == 0, result.output
    assert "[10/10]" in result.stdout and "loads and runs" in result.stdout
    assert run(source, tmp_path / "nearest", "--rotation", 32).exit_code == 0
    calibrated, nearest = (fp4gemm.nn.load(tmp_path / each) for each in ("clean", "nearest"))
    assert {(each[0], each[2]) for each in settings(calibrated).values()} == {("a8w4", 32)}
    unseen, original = (
        torch.randint(3, 15, (4, 32)),
        transformers.AutoModelForCausalLM.from_pretrained(source),
    )
    errors = [typical_error(logits(each, unseen), logits(original, unseen)) for each in (calibrated, nearest)]
    assert errors[0] < errors[1]

    for path in text, *source.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert run(source, tmp_path / "windows", "--calibrate", text, "--precision", "a8w4").exit_code == 0
    assert_same(fp4gemm.nn.load(tmp_path / "windows"), calibrated)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "windows").encode("w5") == [5]


@pytest.mark.parametrize(
    "content, flags, message",
    [
        (b"w1 w2", [], "too little calibration text: it has 2 tokens"),
        (b"", [], "it has 0 tokens"),
        ("w1 w2".encode("utf-16"), [], "text.txt is not UTF-8"),
        (None, [], "text.txt: No such file"),
        (b"w1", ["--rotation", 64], "--rotation is 64"),
        (b"w1", ["--rotation", 32, "--format", "gpt-oss"], "cannot hold a rotation"),
    ],
)
def test_bad_calibration_is_named_and_writes_nothing(source, text, content, flags, message, tmp_path):
    text.unlink() if content is None else text.write_bytes(content)
    result = run(source, tmp_path / "out", "--calibrate", text, *flags)
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_long_text_is_sampled_evenly_and_not_tokenised_whole():
    seen = []

    def tokenizer(piece, truncation, max_length):
        seen.append(len(piece))
        return {"input_ids": [int(word) for word in piece.split()[:max_length]]}

    windows = windows_of("".join(f"{part} " * 100_000 for part in range(4)), tokenizer, 2048)
    assert [each.tolist() for each in windows] == [[512 * [part]] for part in range(4)] and sum(seen) < 20_000


def test_tensors_that_the_class_drops_are_kept(source, tmp_path):
    extra = {"mtp.fc.weight": torch.randn(64, 128)}
    edit_tensors(source, lambda tensors: tensors.update(extra))
    assert "kept 1 tensors" in run(source, tmp_path / "out").stdout
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["mtp.fc.weight"], extra["mtp.fc.weight"])
    assert (
        "mtp.fc" in json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["exclude"]
    )


def test_the_files_beside_the_weights_come_too(tmp_path):
    source, out = tmp_path / "llava", tmp_path / "out"
    any_model("llava", "image").save_pretrained(source)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28})
    templates = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    transformers.LlavaProcessor(images, add_tokenizer(source), 14, chat_template=templates).save_pretrained(
        source
    )
    (source / "pytorch_model.bin").write_text("the float weights again")
    assert run(source, out).exit_code == 0
    processor = transformers.AutoProcessor.from_pretrained(out)
    assert (processor.patch_size, processor.chat_template) == (14, templates)
    assert not (out / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    "target, broken, message",
    [
        (
            "fp4gemm.integrations.transformers.checkpoints.writing._own",
            lambda tensor: tensor[1:].clone(),
            "does not load",
        ),
        (
            "fp4gemm.integrations.transformers.checkpoints.writing._own",
            lambda tensor: tensor // 2,
            "does not load as it was saved",
        ),
        ("fp4gemm.nn.modules.MXFP4Experts.compute", lambda *inputs: 1 / 0, "does not run"),
    ],
)
def test_a_result_that_does_not_load_or_run_is_no_success(
    source, target, broken, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(target, broken)
    result = run(source, tmp_path / "out")
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_disk_with_no_room_is_named_in_one_line(source, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        result = run(source, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 1 and result.stderr.endswith(f"error: {tmp_path / 'out'}: File too large\n")
    assert not (tmp_path / "out").exists()
