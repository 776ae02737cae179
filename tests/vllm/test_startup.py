"""What the plugin takes, leaves and refuses as an engine starts."""

import functools
import os
import re
import sys

import pytest
import torch

from fp4gemm.ops.rehearsal import rehearse
from tests.vllm.checkpoints import TOLERANCE, edit, gap, load, write
from tests.vllm.engines import generate, in_process, probe, start, two_ranks
from tests.vllm.layers import DEVICE, one_rank

FORMATS = "gpt_oss_mxfp4", "mxfp4", "deepseek_v4_fp8", "compressed-tensors", "quark"


def refused(folder, **options):
    """All that a failed start says. A worker's error reaches only the log."""
    message, log = in_process(try_to_start, folder, **options)
    return message + log


def try_to_start(folder, **options):
    try:
        start(folder, **options)
    except Exception as error:
        return str(error)
    raise AssertionError("the engine started")


def state_after_loading_plugins(version=None):
    import vllm.envs
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.plugins import load_general_plugins

    vllm.__version__ = version or vllm.__version__
    load_general_plugins()
    configs = [get_quantization_config(name) for name in FORMATS]
    return (
        {each.__module__.split(".")[0] for each in configs},
        list(vllm.envs.compile_factors()),
        list(sys.modules),
    )


@pytest.mark.parametrize("setting", ["", "0"])
def test_without_the_variable_vllm_is_as_it_was(setting):
    (owners, factors, modules), log = in_process(state_after_loading_plugins, setting=setting)
    assert "fp4gemm.integrations.vllm" in modules, "vLLM did not call the entry point"
    assert owners == {"vllm"} and "FP4GEMM_VLLM" not in factors and "fp4gemm" not in log
    kernels = r"fp4gemm\..*(kernels\.(dense|moe|quantizer|dequantize)|launchers|sm90\.compiler|vllm\.)"
    assert not [name for name in modules if re.match(kernels, name)]


def test_an_untested_version_is_reported():
    (owners, _, _), log = in_process(state_after_loading_plugins, "0.37.0")
    assert owners == {"fp4gemm"} and "tested with vLLM 0.36, and this is 0.37.0" in log


def test_a_version_that_lacks_a_hook_is_refused():
    with pytest.raises(RuntimeError, match=r"this is 0\.99\.0: .*input_hadamard"):
        in_process(load_plugins_without, "vllm.model_executor.layers.quantization.input_hadamard")


def load_plugins_without(module):
    sys.modules[module] = None
    state_after_loading_plugins("0.99.0")


def test_an_unknown_setting_is_refused():
    with pytest.raises(
        ValueError, match="FP4GEMM_VLLM is 'a6w4'; it must be 0, 1 or one of a4w4, a8w4, a16w4"
    ):
        in_process(state_after_loading_plugins, setting="a6w4")


def compile_cache_key(folder):
    from vllm import EngineArgs
    from vllm.compilation.caching import aot_compile_hash_factors

    config = EngineArgs(str(folder), skip_tokenizer_init=True, max_model_len=128).create_engine_config()
    return tuple(aot_compile_hash_factors(config))


def test_the_compile_cache_is_keyed_by_all_that_changes_the_graph(tmp_path):
    def key(setting="1", **conversion):
        folder = write(tmp_path, "mistral", "compressed-tensors", **conversion)
        return in_process(compile_cache_key, folder, setting=setting)[0]

    keys = [key(), key("0"), key("a8w4"), key(precision="a8w4"), key(rotation=32)]
    assert len(set(keys)) == len(keys) and key() == keys[0]


@two_ranks
def test_a_shard_that_cuts_a_block_is_refused(tmp_path):
    folder = write(tmp_path, "mistral", "compressed-tensors", sizes={"intermediate_size": 288})
    message = refused(folder, tensor_parallel_size=2)
    assert "down_proj: each rank has 144 of its 288 inputs, which is not whole blocks of 32" in message


def drop_an_expert(tensors, config):
    for part in "weight_packed", "weight_scale":
        del tensors[f"model.layers.1.mlp.experts.3.up_proj.{part}"]


def store_a_nan(tensors, config):
    tensors["model.layers.0.self_attn.k_proj.weight_scale"][5, 1] = 255


def ask_for_int8(tensors, config):
    (group,) = config["quantization_config"]["config_groups"].values()
    group["input_activations"] = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}


def mix_precisions(tensors, config):
    groups = config["quantization_config"]["config_groups"]
    inputs = {**groups["group_0"]["weights"], "dynamic": True}
    groups["other"] = {**groups["group_0"], "targets": ["re:.*q_proj"], "input_activations": inputs}


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (drop_an_expert, {}, "model.layers.1.mlp.experts.w13_weight_scale holds NaN scales"),
        (store_a_nan, {}, "model.layers.0.self_attn.qkv_proj.weight_scale holds NaN scales"),
        (ask_for_int8, {}, "to run its weights anyway, set FP4GEMM_VLLM to a16w4, a8w4 or a4w4"),
        (mix_precisions, {}, "qkv_proj: vLLM fuses projections here that differ"),
        (lambda tensors, config: None, {"dtype": "float32"}, "pass --dtype bfloat16"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(tmp_path, change, options, cause):
    assert cause in refused(edit(write(tmp_path, "qwen3_moe", "compressed-tensors"), change), **options)


def test_an_activation_that_moe_lacks_is_refused(tmp_path):
    folder = write(tmp_path, "qwen3_moe", "quark")
    assert "experts: its activation is gelu, and not SwiGLU" in in_process(start_with_gelu, folder)[0]


def start_with_gelu(folder):
    from vllm.model_executor.models import qwen3_moe

    qwen3_moe.FusedMoEFactory = functools.partial(qwen3_moe.FusedMoEFactory, activation="gelu")
    return try_to_start(folder)


def build_model(folder, **options):
    from vllm.model_executor.model_loader import get_model_loader

    with one_rank(folder, **options) as config, torch.device(DEVICE):
        get_model_loader(config.load_config).create_model(
            vllm_config=config, model_config=config.model_config
        )


def as_mimos_fp8(tensors, config):
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "store_dtype": "mxfp4",
    }


def ignore_every_layer(tensors, config):
    config["quantization_config"]["ignore"] = ["re:.*"]


def as_floats(tensors, config):
    del config["quantization_config"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (as_mimos_fp8, "vLLM loads it as 'fp8', and the plugin takes only gpt_oss_mxfp4, mxfp4, "),
        (ignore_every_layer, "its quantization_config gives MXFP4 to no linear layer or experts"),
        (as_floats, None),
    ],
)
def test_start_up_says_why_no_layer_is_taken(tmp_path, change, cause):
    _, log = in_process(build_model, edit(write(tmp_path, "mistral", "compressed-tensors"), change))
    message = "FP4GEMM_VLLM is set, but fp4gemm takes none of this model's MXFP4 layers: "
    assert message + cause in log if cause else message not in log


def invariance_of_calls(folder):
    from vllm.model_executor.model_loader import get_model

    with one_rank(folder) as config:
        calls = rehearse(functools.partial(probe, get_model(vllm_config=config)))
    return {call.problem.op: call.problem.batch_invariant for call in calls}


@pytest.mark.parametrize("is_set", [False, True])
def test_vllms_switch_makes_our_calls_batch_invariant(tmp_path, is_set):
    env = {"VLLM_BATCH_INVARIANT": str(int(is_set))}
    found, _ = in_process(invariance_of_calls, write(tmp_path, "qwen3_moe", "quark"), env=env)
    assert found == {"linear": is_set, "moe": is_set}


def methods(model):
    return {
        name: type(getattr(layer, "quant_method", None)).__name__ for name, layer in model.named_modules()
    }


def answer_and_methods(folder):
    llm = start(folder)
    return generate(llm), llm.apply_model(methods)[0]


def test_layers_in_other_formats_stay_with_vllm(tmp_path):
    """One block's MLP is in floats. Its `down_proj` is in FP8."""
    name = "model.layers.1.mlp.down_proj"

    def to_fp8(tensors, config):
        scheme, weight = config["quantization_config"], tensors[f"{name}.weight"].float()
        scale = weight.abs().amax(1, keepdim=True) / 448
        tensors.update(
            {f"{name}.weight": (weight / scale).to(torch.float8_e4m3fn), f"{name}.weight_scale": scale}
        )
        fp8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
        inputs = {**fp8, "strategy": "token", "dynamic": True}
        group = {"targets": [name], "format": "float-quantized", "weights": fp8, "input_activations": inputs}
        scheme["config_groups"]["fp8"] = group
        scheme["ignore"].remove(name)

    folder = write(tmp_path, "mistral", "compressed-tensors", exclude=["lm_head", "1.mlp"])
    (answers, found), log = in_process(answer_and_methods, edit(folder, to_fp8))
    assert found[name] == "CompressedTensorsLinearMethod"
    assert found["model.layers.1.mlp.gate_up_proj"] == "UnquantizedLinearMethod"
    assert found["model.layers.0.mlp.down_proj"] == "Fp4gemmLinearMethod"
    assert "fp4gemm runs 6 MXFP4 layers" in log and "takes none" not in log
    assert gap(answers, load(folder)) < TOLERANCE["a8w4"]


def compile_down_proj(model):
    os.environ.pop("TORCHDYNAMO_DISABLE", None)
    layer = model.model.layers[0].mlp.down_proj
    graphs = []
    compiled = torch.compile(
        layer, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph
    )
    x = torch.randn(3, 384, dtype=torch.bfloat16, device=layer.weight_scale.device)
    return torch.equal(compiled(x)[0], layer(x)[0]), graphs[0].code


def trace_a_layer(folder):
    return start(folder).apply_model(compile_down_proj)[0]


def test_a_linear_layer_compiles_whole(tmp_path):
    (same, code), _ = in_process(trace_a_layer, write(tmp_path, "mistral", "quark", precision="a8w4"))
    assert same and "fp4gemm.linear" in code
