import contextlib
import os
import shlex
import threading
import tracemalloc
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import fp4gemm
from fp4gemm.integrations.transformers.converting import tokens
from fp4gemm.integrations.transformers.converting.blockwise import Blockwise
from fp4gemm.nn.calibration import wide_products
from fp4gemm.nn.calibration.text import read_excerpts, windows_of
from fp4gemm.nn.calibration.wide_products import Float32OnCpu
from tests.convert.sources import (
    add_tokenizer,
    config_in,
    converted,
    deepseek,
    files_in,
    kl_in,
    refused,
    run,
    write_text,
)
from tests.nn.any_model import any_model
from tests.nn.folders import assert_same, edit_tensors, settings
from tests.nn.tiny_models import logits, tiny, typical_error

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")
PACKAGE = "fp4gemm.integrations.transformers.converting"


@pytest.mark.parametrize(
    "flags, options, method",
    [
        ("", {"exclude": "lm_head"}, "quark"),
        ("--format gpt-oss", {"exclude": ["lm_head", "self_attn"]}, "mxfp4"),
        (
            "--precision a4w4 --include-head --exclude layers.0 --format compressed-tensors",
            {"precision": "a4w4", "exclude": "layers.0", "include_head": True},
            "compressed-tensors",
        ),
    ],
)
def test_it_writes_what_the_library_would(source, flags, options, method, tmp_path):
    output = converted(source, tmp_path / "a/b", *flags.split())
    torch.manual_seed(1)
    expected = fp4gemm.nn.convert(tiny("gpt_oss"), **options)
    assert f"converted {len(expected.conversion_report.converted)} layers" in output and "[3/" in output
    assert config_in(tmp_path / "a/b")["quantization_config"]["quant_method"] == method
    assert torch.equal(logits(fp4gemm.nn.load(tmp_path / "a/b")), logits(expected))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--exclude lm_haed", "did you mean 'lm_head'"),
        ("--exclude *", "no layer"),
        ("--device tpu", "--device is 'tpu'"),
        ("--format gpt-oss --precision a4w4", "in a16w4"),
        ("--self-calibrate --calibrate text.txt", "pass one"),
        ("--smooth", "add --self-calibrate"),
        ("--rotation 64", "--rotation is 64"),
        ("--rotation 32 --format gpt-oss", "cannot hold a rotation"),
        ("--self-calibrate --calibration-tokens 10", "too little calibration text"),
    ],
)
def test_bad_options_write_nothing(source, flags, message, out):
    assert message in refused(source, out / "inside", *flags.split())
    assert not out.exists()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (
            lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}),
            "has shape [3]; this model needs [64]",
        ),
        (
            lambda tensors: tensors["model.layers.1.self_attn.q_proj.weight"][3].fill_(torch.inf),
            "model.layers.1.self_attn.q_proj has weights that are not finite",
        ),
    ],
)
def test_a_damaged_source_is_named(source, out, change, message):
    edit_tensors(source, change)
    assert message in refused(source, out) and not (out / "config.json").exists()
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "model.safetensors is truncated" in refused(source, out)


def test_it_calibrates_and_rotates_on_a_text_however_that_was_saved(source, text, tmp_path):
    converted(source, tmp_path / "clean", "--calibrate", text, "--precision", "a8w4")
    converted(source, tmp_path / "nearest", "--rotation", 32)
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
    converted(source, tmp_path / "windows", "--calibrate", text, "--precision", "a8w4")
    assert_same(fp4gemm.nn.load(tmp_path / "windows"), calibrated)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "windows").encode("w5") == [5]


@pytest.mark.parametrize(
    "content, message",
    [
        (b"w1 w2", "too little calibration text: it has 2 tokens"),
        (b"", "it has 0 tokens"),
        ("w1 w2".encode("utf-16"), "text.txt is not UTF-8"),
        ("w1 w2".encode("utf-16-le"), "text.txt is not UTF-8"),
        (None, "text.txt: No such file"),
    ],
)
def test_bad_calibration_is_named_and_writes_nothing(source, text, content, message, out):
    text.unlink() if content is None else text.write_bytes(content)
    assert message in refused(source, out, "--calibrate", text)
    assert not out.exists()


def test_a_text_needs_a_tokenizer(llama, text, out):
    assert "it has no tokenizer" in refused(llama, out, "--calibrate", text)


def test_a_long_text_is_sampled_evenly_in_little_memory_even_from_a_pipe(tmp_path):
    def write():
        with (tmp_path / "pipe").open("w") as pipe:
            for part in range(400):
                pipe.write(f"{part // 100} " * 50_000)

    def tokenizer(piece, truncation, max_length):
        return {"input_ids": [int(word) for word in piece.split()[-max_length:]]}

    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=write, daemon=True).start()
    tracemalloc.start()
    try:
        windows = windows_of(read_excerpts(tmp_path / "pipe", 8 * 512), tokenizer, 8 * 512)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4e6  # of 40 MB
    assert [each.shape for each in windows] == 8 * [(1, 512)]
    assert [int(each[0, -1]) for each in windows[1::2]] == [0, 1, 2, 3]


def add_letters(folder):
    """A tokenizer that reads any text, a byte at a time."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_the_figures_are_those_of_the_loaded_models_and_the_advice_improves_them(tmp_path):
    source, out = tmp_path / "it's a model", tmp_path / "out"
    original = tiny("llama", vocab_size=256)
    original.save_pretrained(source)
    ids, _ = tokens.held_out_tokens(original, add_letters(source))
    output = converted(source, out, "--precision", "a4w4", "--exclude", "[o]_proj")
    with Float32OnCpu():
        theirs, ours = (
            logits(each, ids).float().log_softmax(-1) for each in (original, fp4gemm.nn.load(out))
        )
    assert "On 2,048 tokens of held-out text" in output
    assert kl_in(output) == pytest.approx((theirs.exp() * (theirs - ours)).sum(-1).mean(), abs=1e-4)
    agreement = float(output.partition("same top token")[2].partition("%")[0]) / 100
    assert agreement == pytest.approx((theirs.argmax(-1) == ours.argmax(-1)).float().mean(), abs=1e-3)

    advice = shlex.split(output.splitlines()[-1])
    assert advice[:2] == ["fp4gemm", "convert"] and "--self-calibrate" in advice
    better = converted(*advice[2:], "--calibration-tokens", 2048)
    assert kl_in(better) < kl_in(output) and "does better" not in better
    assert {each[0] for each in settings(fp4gemm.nn.load(out)).values()} == {"a4w4"}
    assert "o_proj" in better


def test_self_calibration_is_seeded(llama, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        converted(llama, tmp_path / name, "--self-calibrate", "--calibration-tokens", 128, "--seed", seed)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b") != files_in(tmp_path / "c")


def test_a_model_that_cannot_write_its_text_asks_for_a_file(llama, out, tmp_path, monkeypatch):
    any_model("t5", "seq2seq").save_pretrained(tmp_path / "t5")
    message = refused(tmp_path / "t5", out, "--self-calibrate")
    assert "only in answer to an input" in message and "--calibrate TEXT_FILE" in message
    monkeypatch.setattr(tokens, "free_memory", lambda device: 100_000)
    message = refused(llama, out, "--self-calibrate")
    assert "sampling needs" in message and "--calibrate TEXT_FILE" in message and not out.exists()
    add_tokenizer(llama)
    assert "--calibrate TEXT_FILE --overwrite" in converted(llama, out)


def test_a_model_of_no_language_is_run_too(tmp_path, out):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    assert "cannot generate" in refused(tmp_path / "vit", out, "--self-calibrate")
    output = converted(tmp_path / "vit", out)
    assert "On a sample input, its output is" in output and "does better" not in output
    assert len(settings(fp4gemm.nn.load(out))) == 12


@pytest.mark.parametrize(
    "target, broken, message",
    [
        (
            f"{PACKAGE}.shards._end_to_end",
            lambda parts: parts[0].flatten(0, -2) // 2,
            "does not load as it was saved",
        ),
        ("fp4gemm.nn.modules.MXFP4Experts.compute", lambda self, x, *rest: x * torch.nan, "does not run"),
    ],
)
def test_a_result_that_does_not_load_or_run_is_no_success(
    target, broken, message, tmp_path, out, monkeypatch
):
    tiny("qwen3_moe").save_pretrained(tmp_path / "moe")
    monkeypatch.setattr(target, broken)
    assert message in refused(tmp_path / "moe", out)
    assert os.listdir(out) == [".converting"]


def test_a_kernel_that_fails_is_not_hidden(source, out, monkeypatch):
    monkeypatch.setattr("fp4gemm.nn.modules.MXFP4Experts.compute", lambda *inputs: 1 / 0)
    assert isinstance(run(source, out).exception, ZeroDivisionError) and not (out / "config.json").exists()


@pytest.mark.parametrize("calibrated", [False, True])
def test_it_holds_one_block_at_a_time(calibrated, tmp_path, out, monkeypatch):
    source, held = deepseek(tmp_path / "source", num_hidden_layers=3), []

    @contextlib.contextmanager
    def watching(self, block, visit=Blockwise.visit):
        with visit(self, block):
            weights = (*self.model.model.layers.named_parameters(), *self.model.model.layers.named_buffers())
            held.append(
                len({key.split(".")[0] for key, each in weights if each.dim() > 1 and any(each.stride())})
            )
            yield

    monkeypatch.setattr(Blockwise, "visit", watching)
    converted(source, out, *["--calibrate", write_text(tmp_path / "text.txt", 300)] * calibrated)
    assert held == 9 * [1]  # to round each, and to run the source and the result


def test_wide_products_give_the_experts_own_results():
    model = tiny("qwen3_moe")
    with (
        Float32OnCpu(),
        mock.patch.object(wide_products, "_expert_by_expert", wraps=wide_products._expert_by_expert) as used,
    ):
        ours = logits(model)
    assert used.called and typical_error(ours, logits(model)) < 0.01
