"""Which published quantisation schemes can be converted. Any other is refused from its config alone."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fp4gemm.integrations.transformers.checkpoints.folders import read_json
from fp4gemm.integrations.transformers.checkpoints.rotations import targeted

Json = Mapping[str, Any]
# For a layer's name, the rows and columns that share a scale if its weight is FP8 in blocks.
Fp8Blocks = Callable[[str], Sequence[int] | None]

ACCEPTED = "fp4gemm converts from bf16, fp16, fp32, FP8 and NVFP4"
# ModelOpt's earlier exports say how they are quantised only here.
MODELOPT_CONFIG = "hf_quant_config.json"
_MODELOPT_BLOCKS: dict[Any, Sequence[int] | None] = {
    "FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": None,
    "MXFP8": (1, 32),
    "NVFP4": None,
    "W4A16_NVFP4": None,
}
_IN_MXFP4 = "it is already quantised to MXFP4, and fp4gemm.nn.load runs it as it is"


def read_source_scheme(folder: Path, config: Json) -> Fp8Blocks | None:
    """Given its `quantization_config`. None for a checkpoint in floats."""
    if not config and (folder / MODELOPT_CONFIG).is_file():
        config = {**read_json(folder / MODELOPT_CONFIG), "quant_method": "modelopt"}
    if not config:
        return None
    method = config.get("quant_method")
    if method == "mxfp4" or config.get("expert_dtype") == "fp4" or config.get("store_dtype") == "mxfp4":
        raise ValueError(_IN_MXFP4)
    try:
        if method in ("fp8", "fbgemm_fp8", "mxfp8"):
            return _always(config.get("weight_block_size"))
        if method in ("modelopt", "modelopt_fp4"):
            return _read_modelopt(config.get("quantization") or config)
        if method == "compressed-tensors":
            return _read_compressed(config)
        if method == "quark":
            return _read_quark(config)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"its quantization_config is damaged: {error}") from None
    raise ValueError(f"it is quantised with quant_method {method!r}; {ACCEPTED}")


def _always(block: Any) -> Fp8Blocks:
    if block is not None and (len(block) != 2 or not all(type(each) is int and each > 0 for each in block)):
        raise ValueError(f"its FP8 block size is {block!r}; it must be two positive integers")
    return lambda name: block


def _read_modelopt(config: Json) -> Fp8Blocks:
    layers = {name: each.get("quant_algo") for name, each in (config.get("quantized_layers") or {}).items()}
    usual = config.get("quant_algo")
    for algorithm in layers.values() if usual == "MIXED_PRECISION" else [usual]:
        if algorithm not in _MODELOPT_BLOCKS:
            raise ValueError(f"it is quantised with ModelOpt's {algorithm!r}; {ACCEPTED}")
    return lambda name: _MODELOPT_BLOCKS.get(layers.get(name, usual))


def _read_compressed(config: Json) -> Fp8Blocks:
    for entry in ("transform_config", "sparsity_config"):
        if config.get(entry):
            raise ValueError(f"its quantization_config has a {entry}, which a conversion would lose")
    blocks: dict[str, Fp8Blocks] = {}
    for label, group in (config.get("config_groups") or {}).items():
        weights = group.get("weights") or {}
        kind, size = (weights.get("type"), weights.get("num_bits")), weights.get("group_size")
        if (kind, size) == (("float", 4), 32):
            raise ValueError(_IN_MXFP4)
        if weights and kind != ("float", 8) and (kind, size) != (("float", 4), 16):
            format = group.get("format") or config.get("format")
            raise ValueError(f"its {label!r} has weights in {kind[0]}{kind[1]}, as {format!r}; {ACCEPTED}")
        block = weights.get("block_structure") or ([1, size] if size and size > 0 else None)
        blocks |= dict.fromkeys(group.get("targets") or (), _always(block))
    target_of = targeted(blocks)
    return lambda name: blocks[target](name) if (target := target_of([name])) else None


def _read_quark(config: Json) -> Fp8Blocks:
    algorithms = config.get("algo_config") or []
    for algorithm in [algorithms] if isinstance(algorithms, dict) else algorithms:
        if algorithm.get("name") == "quarot" or any(map(algorithm.get, ("online_r1_rotation", "r3", "r4"))):
            raise ValueError("its algo_config rotates activations at run time, which a conversion would lose")
    groups = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    layers = [config.get("global_quant_config") or {}, *(each for group in groups for each in group.values())]
    blocks = set()
    for weight in filter(None, (layer.get("weight") for layer in layers)):
        weight = weight[0] if isinstance(weight, list) else weight
        if (weight.get("dtype"), weight.get("group_size")) == ("fp4", 32):
            raise ValueError(_IN_MXFP4)
        if not str(weight.get("dtype")).startswith("fp8"):
            raise ValueError(f"it has weights in Quark's {weight.get('dtype')!r}; {ACCEPTED}")
        blocks |= {tuple(weight["block_size"])} if weight.get("block_size") else set()
    if len(blocks) > 1:
        raise ValueError(f"its FP8 layers have blocks of several sizes, {sorted(blocks)}")
    return _always(next(iter(blocks), None))
