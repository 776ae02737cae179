"""What `fp4gemm convert` writes from a DeepSeek-V3 in block FP8, in a real engine."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.convert.sources import converted, deepseek
from tests.nn.tiny_models import tiny
from tests.vllm.checkpoints import TOLERANCE, gap, load
from tests.vllm.engines import ON_GPU, answer, in_process

# vLLM's MLA kernels take only DeepSeek's own head sizes.
SIZES = {
    "vocab_size": 512,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
# The CPU's stand-ins have no MLA, so there vLLM expands the keys and values, by the same layers.
WITHOUT_MLA = {} if ON_GPU else {"VLLM_MLA_DISABLE": "1"}


@pytest.mark.parametrize(
    "flags", ["", "--self-calibrate --calibration-tokens 512 --smooth"], ids=["nearest", "calibrated"]
)
def test_deepseek_from_block_fp8(tmp_path, flags):
    converted(deepseek(tmp_path / "source", **SIZES), tmp_path / "out", *flags.split())
    answers, log = in_process(answer, tmp_path / "out", env=WITHOUT_MLA)
    assert gap(answers, load(tmp_path / "out")) < TOLERANCE["a16w4"]
    assert log.count("fp4gemm runs") == 1


@pytest.fixture(scope="module")
def smoothed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoothed")
    tiny("llama", vocab_size=512, head_dim=64).save_pretrained(folder / "source")
    flags = ["--self-calibrate", "--calibration-tokens", 256, "--precision", "a4w4"]
    converted(folder / "source", folder / "out", *flags)
    return folder / "out"


def test_a_smoothed_model_takes_no_adapter(smoothed):
    with pytest.raises(ValueError, match=r"--enable-lora: this model was smoothed.*--no-smooth"):
        in_process(answer, smoothed, enable_lora=True)


def test_a_smoothed_model_stops_vllm_without_the_plugin(smoothed, tmp_path):
    """vLLM has no MXFP4 kernel for a CPU, so its loader gets the float model with what smoothing added."""
    source = shutil.copytree(smoothed.parent / "source", tmp_path / "source")
    tensors = {key: each for path in smoothed.glob("*.safetensors") for key, each in load_file(path).items()}
    added = {key: each for key, each in tensors.items() if not key.startswith(("model.", "lm_head."))}
    save_file(load_file(source / "model.safetensors") | added, source / "model.safetensors")
    with pytest.raises(ValueError, match="set FP4GEMM_VLLM=1, as vLLM alone would apply adapters wrongly"):
        in_process(answer, smoothed if ON_GPU else source, setting="0")
