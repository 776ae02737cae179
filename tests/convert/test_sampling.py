import pytest
import torch
import transformers

import fp4gemm
from fp4gemm.nn import SelfCalibration
from fp4gemm.nn.calibration.sampling import sample_text
from tests.convert.sources import config_in, converted
from tests.nn.any_model import any_model
from tests.nn.folders import assert_same
from tests.nn.tiny_models import logits, tiny


def test_tokens_are_drawn_from_the_models_own_distribution_whatever_its_settings():
    model = tiny("llama", torch.float32, max_position_embeddings=64, initializer_range=0.3).train()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, max_length=4)
    settings, state = model.generation_config, torch.get_rng_state()
    ids = torch.cat(sample_text(model, SelfCalibration(4096, seed=3)))
    assert ids.shape == (64, 64) and (ids[:, 0] == 1).all() and not (ids == 2).any()
    assert (
        model.generation_config is settings and model.training and torch.equal(torch.get_rng_state(), state)
    )
    # At temperature 1, and only there, the mean surprise at a drawn token is the mean entropy.
    chances = logits(model, ids)[:, 1:-1].index_fill(-1, torch.tensor(2), -1e9).log_softmax(-1)
    surprise, entropy = (
        -chances.gather(-1, ids[:, 2:, None]).mean(),
        -(chances.exp() * chances).sum(-1).mean(),
    )
    assert surprise == pytest.approx(entropy, rel=0.03)


@pytest.mark.parametrize("options", [{"tokens": 0}, {"tokens": 1e4}, {"seed": -1}, {"seed": "a"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"SelfCalibration's {next(iter(options))}"):
        SelfCalibration(**options)


def test_python_calibrates_and_smooths_as_the_command_does(llama, out):
    converted(llama, out, "--self-calibrate", "--calibration-tokens", 128, "--seed", 7, "--precision", "a4w4")
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    fp4gemm.nn.convert(model, precision="a4w4", rotation=32, calibration=SelfCalibration(128, seed=7))
    assert_same(fp4gemm.nn.load(out), model)
    assert model.config.fp4gemm_smoothed and config_in(out)["fp4gemm_smoothed"]


def test_a_model_that_cannot_write_asks_for_batches(monkeypatch):
    def out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    large = tiny("llama")
    monkeypatch.setattr(large, "generate", out_of_memory)
    reasons = {
        "cannot generate": torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)),
        "only in answer": any_model("t5", "seq2seq"),
        "too large": large,
    }
    for reason, model in reasons.items():
        with pytest.raises(ValueError, match=f"{reason}.*pass batches"):
            fp4gemm.nn.convert(model, calibration=SelfCalibration(128))
