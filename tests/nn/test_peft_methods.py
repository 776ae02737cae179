"""Every method that PEFT has does to a quantised model what it does to that model's float twin."""

import copy
import dataclasses

import peft
import pytest
import torch

from tests.nn.tiny_models import TOKENS, convert_with_twin, logits, tiny, typical_error

pytestmark = pytest.mark.filterwarnings("ignore")
# What a method needs beyond its defaults to fit a tiny model.
NEEDS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 2, "target_modules": "self_attn"},
    "C3A": {"block_size": 16},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "down_proj"]},
    "POLY": {"n_tasks": 1},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 6]},
    "VBLORA": {"vector_length": 16},
}
REFUSED = {"GLORA"}  # it takes no subclass of nn.Linear
LORA_VARIANTS = [{"use_dora": True}, *({"init_lora_weights": each} for each in ("pissa", "olora"))]
CASES = [(kind.value, {}) for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING] + [
    ("LORA", each) for each in LORA_VARIANTS
]


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    return convert_with_twin(tiny("llama", torch.float32, use_cache=False, initializer_range=0.08))


def adapted(model, method, options):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    usual = {"target_modules": ["q_proj", "down_proj"], "num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
    usual = {each.name: usual[each.name] for each in dataclasses.fields(kind) if each.name in usual}
    torch.manual_seed(0)
    return peft.get_peft_model(copy.deepcopy(model), kind(**usual | NEEDS.get(method, {}) | options)).eval()


def stages(model, method, options):
    """The logits with the adapter, its gradients, and the logits once it is merged."""
    model = adapted(model, method, options)
    trained = [each for each in model.parameters() if each.requires_grad]
    torch.manual_seed(1)
    for each in trained:
        each.data += 0.05 * torch.randn(each.shape)
    inputs = {"input_ids": TOKENS}
    inputs |= {"task_ids": torch.zeros(2, dtype=int)} if method in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    yield model(**inputs).logits.detach()
    torch.manual_seed(2)
    model(**inputs, labels=TOKENS).loss.backward()
    yield torch.cat([each.grad.flatten() for each in trained if each.grad is not None])[None]
    yield logits(model.merge_and_unload())


@pytest.mark.parametrize(
    "method, options",
    CASES,
    ids=lambda each: each if isinstance(each, str) else "-".join(map(str, each.values())),
)
def test_it_is_right_or_refused(method, options, pair, tmp_path):
    if method == "XLORA":  # it mixes adapters that were saved
        options = {"hidden_size": 64, "adapters": {name: str(tmp_path / name) for name in "01"}}
        for rank, folder in enumerate(options["adapters"].values(), 4):
            adapted(pair[1], "LORA", {"init_lora_weights": False, "r": rank}).save_pretrained(folder)
    ours, twins = (stages(each, method, options) for each in pair)
    for stage in "install", "train", "merge":
        try:
            expected = next(twins)
        except (ValueError, TypeError, AttributeError, ImportError, RuntimeError) as error:
            if stage == "install":
                pytest.skip(f"PEFT does not run it on the float model: {error}")
            break
        if method in REFUSED:
            with pytest.raises(ValueError, match=r"MXFP4Linear.* is not supported"):
                next(ours)
            break
        assert typical_error(next(ours), expected) < 0.03, stage
