"""SmolLM2 from the hub, through the command line and back."""

import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import fp4gemm
from fp4gemm.cli import app
from tests.nn.tiny_models import convert_with_twin, logits, typical_error

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Four score and seven years ago our fathers brought forth on this continent a new nation"


@pytest.fixture(scope="module")
def tokens():
    return torch.tensor([AutoTokenizer.from_pretrained(NAME).encode(TEXT)])


@pytest.fixture(scope="module")
def models(tokens):
    """The converted model, its fake-quantised copy, and the original's logits."""
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    original = logits(model, tokens)
    return *convert_with_twin(model, exclude="lm_head"), original


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    result = CliRunner().invoke(app, ["convert", NAME, str(folder)])
    assert result.exit_code == 0, result.output
    return folder, result.stdout


def test_it_follows_its_fake_quantised_copy(models, tokens):
    model, twin, original = models
    expected = logits(twin, tokens)
    assert typical_error(logits(model, tokens), expected) < 0.1 * typical_error(original, expected)


def test_the_command_reports_the_sizes_and_the_quality(written):
    assert "converted 210 layers" in written[1] and "tokens of held-out text" in written[1]
    assert 0.3 < float(re.search(r"KL divergence from the source +([\d.]+)", written[1])[1]) < 0.6
    assert "left lm_head alone" in written[1] and "from 269.0 MB to 113.1 MB" in written[1]


def test_it_generates_text(written):
    model, tokenizer = fp4gemm.nn.load(written[0]), AutoTokenizer.from_pretrained(written[0])
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=6, do_sample=False)[0])


def test_weights_left_out_a_new_process_gives_the_same_logits(written, models, tokens, tmp_path):
    script = (
        f"import sys, torch, fp4gemm; torch.set_num_threads({torch.get_num_threads()});"
        f"torch.save(fp4gemm.nn.load(sys.argv[1])(torch.tensor({tokens.tolist()})).logits, sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", script, written[0], tmp_path / "logits.pt"], check=True)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), logits(models[0], tokens))
