"""Tiny DeepSeek-V4 and Kimi-K3, with the published config fields and tensor names, in vLLM's own model code.

Attention is left out, FP8 layers are loaded and not run, and the routed experts are called directly.
"""

import importlib
import json
from dataclasses import replace
from unittest import mock

import torch
from safetensors.torch import save_file

import fp4gemm
from fp4gemm.integrations.vllm.shapes import served_calls
from fp4gemm.tools.harness.shapes import read_shapes
from tests.contract.cases import exact_moe, random_layer
from tests.vllm.engines import ON_GPU, in_process
from tests.vllm.flagship_configs import DEEPSEEK_V4, EXPERTS, HIDDEN, INTER, KIMI_K3, LATENT
from tests.vllm.layers import in_both_layouts, one_rank


def write(folder, config, layer, names_and_dtypes, others=None):
    """`names_and_dtypes` are those of a matrix's codes and scales."""
    tensors = dict(others or {})
    for (name, dtype), gate_up, down in zip(
        names_and_dtypes.items(), layer.gate_up.to_packed(), layer.down.to_packed(), strict=True
    ):
        for expert in range(EXPERTS):
            matrices = zip(("w1", "w3", "w2"), (*gate_up[expert].chunk(2), down[expert]), strict=True)
            tensors |= {name.format(expert, key): matrix.clone().view(dtype) for key, matrix in matrices}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_deepseek(folder, layer, **changes):
    matrix, shared = "layers.0.ffn.experts.{}.{}", {}
    for key, shape in {"w1": (INTER, HIDDEN), "w3": (INTER, HIDDEN), "w2": (HIDDEN, INTER)}.items():
        name = f"layers.0.ffn.shared_experts.{key}"
        shared[f"{name}.weight"] = torch.randn(shape).to(torch.float8_e4m3fn)
        shared[f"{name}.scale"] = torch.ones(shape[0] // 128, shape[1] // 128).to(torch.float8_e8m0fnu)
    names = {f"{matrix}.weight": torch.int8, f"{matrix}.scale": torch.float8_e8m0fnu}
    return write(folder, DEEPSEEK_V4 | changes, layer, names, shared)


def write_kimi(folder, layer):
    matrix = "language_model.model.layers.0.block_sparse_moe.experts.{}.{}"
    names = {f"{matrix}.weight_packed": torch.uint8, f"{matrix}.weight_scale": torch.uint8}
    return write(folder, KIMI_K3, layer, names)


def loud_layer(hidden):
    """Its tokens go well past both models' limits."""
    layer = random_layer(19, EXPERTS, hidden, INTER, top_k=6)
    return layer._replace(x=layer.x * 8)


def no_attention(*args, **kwargs):
    return torch.nn.Module()


def load_without_attention(config):
    from vllm.model_executor.model_loader import get_model

    if config.model_config.hf_config.model_type == "kimi_k3":
        code, builders = "kimi_k3.nvidia", {"MultiHeadLatentAttention": no_attention}
        builders["maybe_init_gemm_rs_ar"] = lambda *args, **kwargs: False  # which is for several GPUs
    elif ON_GPU:
        code, builders = "deepseek_v4.nvidia", {"_select_dsv4_attn_cls": lambda config: no_attention}
    else:
        code, builders = "deepseek_v4.cpu", {"DeepseekV4CPUAttention": no_attention}
    if not ON_GPU:
        torch.cuda.Stream = torch.cuda.Event = mock.Mock
    with (
        mock.patch.multiple(importlib.import_module(f"vllm.models.{code}.model"), **builders),
        mock.patch("vllm.model_executor.layers.quantization.fp8.init_fp8_linear_kernel"),
    ):
        return get_model(vllm_config=config)


def run_experts(folder, *inputs, **options):
    """Their results, and the method of each layer by the end of its name."""
    with one_rank(folder, **options) as config:
        layers = dict(load_without_attention(config).named_modules())
        (experts,) = (layer for name, layer in layers.items() if name.endswith(".routed_experts"))
        methods = {
            ".".join(name.split(".")[-2:]): type(getattr(layer, "quant_method", None)).__name__
            for name, layer in layers.items()
        }
        return in_both_layouts(experts, *inputs), methods


def run_as_foretold(folder, layer, **options):
    """The experts make the call that `fp4gemm tune --model` finds in the config."""
    env = {"FP4GEMM_MISSES": str(misses := folder / "misses.csv")}
    outcome = in_process(run_experts, folder, layer.x, *layer[3:], env=env, **options)
    (foretold,) = served_calls(str(folder), 1, False, None).calls
    assert foretold in {replace(miss, m=1, layout="plain") for miss in read_shapes(misses)}
    return outcome


def assert_match(results, layer, **options):
    """Within the rounding of bf16 results, which the batched layout also adds up in bf16."""
    exact = exact_moe(layer, **options)
    for layout, tolerance in {"list": 2**-8, "batched": 2**-7}.items():
        error = (torch.tensor(results[layout]) - exact).norm() / exact.norm()
        print(f"{layout}: {error:.2e}")
        assert error < tolerance
    unlimited = exact_moe(layer, **options | {"activation": fp4gemm.SwiGLU()})
    assert (unlimited - exact).norm() > 0.1 * exact.norm()


def test_deepseek_v4s_experts_are_ours_and_its_fp8_layers_are_vllms(tmp_path):
    layer = loud_layer(HIDDEN)
    (results, methods), log = run_as_foretold(write_deepseek(tmp_path, layer), layer)
    assert_match(results, layer, precision="a8w4", activation=fp4gemm.SwiGLU(limit=10))
    assert methods["shared_experts.down_proj"] == "Fp8LinearMethod"
    assert "fp4gemm runs 1 MXFP4 layers, in a8w4: 1 x model.layers.*.ffn.experts" in log


def test_kimi_k3s_experts_are_ours_and_its_float_layers_are_vllms(tmp_path):
    layer = loud_layer(LATENT)
    (results, methods), log = run_as_foretold(write_kimi(tmp_path, layer), layer, language_model_only=True)
    assert_match(results, layer, precision="a16w4", activation=fp4gemm.SiTU(gate_limit=4, up_limit=25))
    assert not methods["block_sparse_moe.routed_expert_up_proj"].startswith("Fp4gemm")
    assert "fp4gemm runs 1 MXFP4 layers, in a16w4" in log


def test_deepseek_v4s_fp8_experts_stay_with_vllm(tmp_path):
    """As its base models have them."""
    folder = write_deepseek(tmp_path, loud_layer(HIDDEN), expert_dtype="fp8")
    assert in_process(takes_experts, folder)[0] is False
    assert in_process(takes_experts, write_deepseek(tmp_path, loud_layer(HIDDEN)))[0] is True


def takes_experts(folder):
    with one_rank(folder) as config:
        layer = mock.Mock(**{"expert_map_manager.num_fused_shared_experts": 0})
        return config.quant_config.settings_of(layer, "model.layers.0.ffn.experts") is not None
