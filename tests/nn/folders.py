"""Writing, editing and comparing checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file

from fp4gemm.nn import MXFP4Experts, MXFP4Linear
from tests.nn.tiny_models import TOKENS, logits


def settings(model):
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, MXFP4Linear | MXFP4Experts))
    return {name: (layer.precision, layer.rounding, layer.rotation) for name, layer in layers}


def assert_same(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert settings(loaded) == settings(model)
    tokens = TOKENS % model.config.get_text_config().vocab_size
    assert torch.equal(logits(loaded, tokens), logits(model, tokens))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def save_with_compressed_tensors(theirs, preset, folder, ignore):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    apply_quantization_config(theirs, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignore))
    for module in theirs.modules():
        if hasattr(module, "quantization_scheme"):
            blocks = module.weight.detach().unflatten(1, (-1, 32))
            scales, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), module.quantization_scheme.weights)
            module.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(folder)
    compressor.update_config(folder)
