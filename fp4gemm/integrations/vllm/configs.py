"""Which layers are ours, in each checkpoint format. Every other layer gets the method that vLLM gives it.

These classes replace vLLM's under its own names, which its models and loaders compare against. vLLM finds a
layer's entry in the config, since it knows how it renames and fuses layers. We read that entry as
`fp4gemm.nn.load` does.
"""

import functools
import re
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config, register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    get_layer_partition_names,
)
from vllm.model_executor.layers.quantization.input_hadamard import InputHadamardLinearMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata

from fp4gemm.format.rounding import BLOCK
from fp4gemm.integrations.transformers.checkpoints.rotations import MATRIX_KEY
from fp4gemm.integrations.transformers.checkpoints.schemes import (
    OVERRIDE_ADVICE,
    ROUNDING_KEY,
    Json,
    read_scheme,
)
from fp4gemm.integrations.transformers.checkpoints.stored_layers import CODES_KEY
from fp4gemm.integrations.vllm import VARIABLE, read_setting
from fp4gemm.integrations.vllm.experts import UNFUSE_ADVICE, Fp4gemmExpertsMethod
from fp4gemm.integrations.vllm.gpt_oss import INPUT_SCALE_KEY, join_gate_and_up, stack_experts
from fp4gemm.integrations.vllm.linear import Fp4gemmLinearMethod
from fp4gemm.integrations.vllm.method import Settings, Startup, refusal
from fp4gemm.nn.calibration.smoothed import SMOOTHED_GUARD

_EXPERTS_ROTATION_KEY = re.compile(r"\.experts\.(.*\.)?input_rotation$")


class Fp4gemmConfig:
    """Goes before one of vLLM's configs among a class's bases."""

    packed_modules_mapping: dict[str, list[str]]

    def settings_of(self, layer: Any, name: str) -> Settings | None:
        """Of one matrix of the checkpoint, if that is MXFP4."""
        raise NotImplementedError

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        super().maybe_update_config(model_name, hf_config, revision)  # type: ignore[misc]
        self.checkpoint, self.hf_config = (model_name, revision), hf_config

    def get_checkpoint_weight_mapper(self) -> Any:
        guard = WeightsMapper(orig_to_new_substr={SMOOTHED_GUARD: None})
        return super().get_checkpoint_weight_mapper() | guard  # type: ignore[misc]

    @functools.cached_property
    def startup(self) -> Startup:
        return Startup()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        found = {self.settings_of(layer, name) for name in self.matrices_of(layer, prefix)}
        if not any(found):
            return super().get_quant_method(layer, prefix)  # type: ignore[misc]
        settings, *others = found
        if others or settings is None:
            raise refusal(prefix, "vLLM fuses projections here that differ in format, precision or rotation")
        if isinstance(layer, RoutedExperts):
            return Fp4gemmExpertsMethod(prefix, settings, self.startup, layer)
        if prefix.endswith(".kv_b_proj"):
            # MLA reads this weight by multiplying an identity matrix, which must not be rounded.
            settings = settings._replace(precision="a16w4")
        return self.linear_method(prefix, settings)

    def linear_method(self, prefix: str, settings: Settings) -> Any:
        return Fp4gemmLinearMethod(prefix, settings, self.startup)

    def matrices_of(self, layer: Any, prefix: str) -> list[str]:
        """The checkpoint's names for what vLLM fuses into this layer. The first expert stands for all."""
        if isinstance(layer, RoutedExperts):
            projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            return [f"{prefix}.0.{each}" for each in projections if each]
        if isinstance(layer, LinearBase):
            return get_layer_partition_names(prefix, self.packed_modules_mapping)
        if isinstance(layer, ParallelLMHead) and self.settings_of(layer, prefix):
            # vLLM lets a config target all linear layers and still hold this one in floats.
            model, revision = self.checkpoint
            stored = get_safetensors_params_metadata(model, revision=revision)
            return [prefix] if any(key.endswith("lm_head.weight_scale") for key in stored) else []
        return []

    def read(self, name: str, config: Json, has_input_scales: bool = False) -> Settings:
        """`config` is a `quantization_config` with this layer's entry alone."""
        setting = read_setting()
        try:
            rounding = getattr(self.hf_config, ROUNDING_KEY, None)
            scheme = read_scheme(config, None if setting == "1" else setting, rounding)
            activations, rotation = scheme.activations_of([name]), scheme.rotation_of([name])
        except ValueError as error:
            advice = f"; to run its weights anyway, set {VARIABLE} to a16w4, a8w4 or a4w4"
            raise refusal(name, str(error).replace(OVERRIDE_ADVICE, advice)) from None
        return Settings(CODES_KEY.get(scheme.format, "weight"), *activations, rotation, has_input_scales)

    @property
    def is_gpt_oss(self) -> bool:
        return self.hf_config.model_type == "gpt_oss"


class Fp4gemmGptOssConfig(Fp4gemmConfig, GptOssMxfp4Config):
    def settings_of(self, layer: Any, name: str) -> Settings | None:
        return self.read(name, {"quant_method": "mxfp4"}) if isinstance(layer, RoutedExperts) else None


class Fp4gemmMxfp4Config(Fp4gemmConfig, Mxfp4Config):
    """Kimi-K3's, which is compressed-tensors under another name. vLLM takes its experts alone as MXFP4."""

    def settings_of(self, layer: Any, name: str) -> Settings | None:
        if not isinstance(layer, RoutedExperts):
            return None
        stored = getattr(self.hf_config, "quantization_config", None) or {}
        if stored.get("transform_config"):
            raise refusal(name, "it is rotated, and vLLM's loader for this model cannot load a rotation")
        method = "compressed-tensors" if "config_groups" in stored else "mxfp4"
        settings = self.read(name, {**stored, "quant_method": method})
        return settings._replace(codes_key="weight", has_float_scales=True)


# vLLM has one for each platform.
_DeepseekV4Config: Any = get_quantization_config("deepseek_v4_fp8")


class Fp4gemmDeepseekV4Config(Fp4gemmConfig, _DeepseekV4Config):
    def matrices_of(self, layer: Any, prefix: str) -> list[str]:
        return [prefix] if isinstance(layer, RoutedExperts) else []

    def settings_of(self, layer: Any, name: str) -> Settings | None:
        is_skipped = is_layer_skipped(name, self.ignored_layers, fused_mapping=self.packed_modules_mapping)
        if is_skipped or self.expert_dtype != "fp4" or self.moe_quant_algo == "NVFP4":
            return None
        if layer.expert_map_manager.num_fused_shared_experts:
            raise refusal(name, f"an FP8 shared expert is fused with its MXFP4 ones; {UNFUSE_ADVICE}")
        settings = self.read(name, {"quant_method": "fp8", "expert_dtype": "fp4"})
        return settings._replace(has_float_scales=True)


class Fp4gemmCompressedTensorsConfig(Fp4gemmConfig, CompressedTensorsConfig):
    def matrices_of(self, layer: Any, prefix: str) -> list[str]:
        ignored = isinstance(layer, LinearBase) and self.get_scheme_dict(layer, prefix) is None
        return [] if ignored else super().matrices_of(layer, prefix)

    def settings_of(self, layer: Any, name: str) -> Settings | None:
        entry = self.get_scheme_dict(layer, name) or self.get_scheme_dict(_Linear(), name)
        if not entry or not self._is_mxfp4(entry["weights"]):
            return None
        group = {key: _as_json(value) for key, value in entry.items()}
        config = {
            "quant_method": "compressed-tensors",
            "config_groups": {"group": {**group, "targets": ["Linear"]}},
            "transform_config": _as_json(self.transform_config),
        }
        inputs = entry["input_activations"]
        return self.read(name, config, has_input_scales=inputs is not None and not inputs.dynamic)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """vLLM renames the layers in `ignore` but not in `transform_config`, and so rotates float ones."""
        super().apply_vllm_mapper(hf_to_vllm_mapper)

        def renamed(targets: list[str]) -> list[str]:
            renamer = CompressedTensorsConfig({}, targets, self.quant_format)
            renamer.apply_vllm_mapper(hf_to_vllm_mapper)
            return renamer.ignore

        for group in self.transform_config.config_groups.values() if self.transform_config else ():
            for entry in group.apply:
                entry.targets, entry.ignore = renamed(entry.targets), renamed(entry.ignore)

    def get_checkpoint_weight_mapper(self) -> Any:
        mapper = super().get_checkpoint_weight_mapper()
        if not any(self._is_mxfp4(entry["weights"]) for entry in self.target_scheme_map.values()):
            return mapper
        # The rotation is in our kernels, so its stored matrix has no parameter to go to.
        transforms = [join_gate_and_up] if self.is_gpt_oss else []
        return mapper | WeightsMapper(weights_transforms=transforms, orig_to_new_regex={MATRIX_KEY: None})


def _as_json(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else value


class _Linear:
    """For experts and `lm_head`, which a checkpoint targets as linear layers. vLLM matches a class's name."""


class Fp4gemmQuarkConfig(Fp4gemmConfig, QuarkConfig):
    experts_mapper = WeightsMapper()

    def matrices_of(self, layer: Any, prefix: str) -> list[str]:
        """vLLM looks a fused layer up whole, and checks that its parts agree."""
        return (
            [prefix] if isinstance(layer, RoutedExperts | LinearBase) else super().matrices_of(layer, prefix)
        )

    def settings_of(self, layer: Any, name: str) -> Settings | None:
        excluded, is_experts = self.quant_config.get("exclude") or [], isinstance(layer, RoutedExperts)
        if should_ignore_layer(name, excluded, self.packed_modules_mapping, check_children=is_experts):
            return None
        entry = self._find_matched_config(name, type(layer)) or {}
        weight, inputs = (
            self._unwrap_single_quant_config(entry.get(key)) for key in ("weight", "input_tensors")
        )
        if not isinstance(weight, dict) or (weight.get("dtype"), weight.get("group_size")) != ("fp4", BLOCK):
            return None
        config = {
            "quant_method": "quark",
            "export": self.quant_config["export"],
            "global_quant_config": {**entry, "weight": weight, "input_tensors": inputs},
        }
        settings = self.read(name, config, isinstance(inputs, dict) and not inputs["is_dynamic"])
        if not is_experts:
            return settings
        sizes = {
            size for each, size in self.input_rotation_sizes.items() if f"{each}.".startswith(f"{name}.")
        }
        if sizes - {BLOCK}:
            raise refusal(name, f"its inputs are rotated in blocks of {max(sizes - {BLOCK})}, not of {BLOCK}")
        return settings._replace(rotation=BLOCK if sizes else None)

    def linear_method(self, prefix: str, settings: Settings) -> Any:
        size = self._input_rotation_size(prefix)
        method = super().linear_method(prefix, settings._replace(rotation=BLOCK if size == BLOCK else None))
        return InputHadamardLinearMethod(method, size, rotate_weight=False) if size else method

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        if isinstance(method, Fp4gemmExpertsMethod) and self.is_gpt_oss:
            stack = functools.partial(stack_experts, experts=layer.global_num_experts)
            self.experts_mapper = WeightsMapper(
                weights_transforms=[stack] if layer.use_ep else [], orig_to_new_regex={INPUT_SCALE_KEY: None}
            )
        return method

    def get_checkpoint_weight_mapper(self) -> Any:
        # Experts' rotation is in our kernels, so its stored matrices have no parameter to go to.
        rotations = WeightsMapper(orig_to_new_regex={_EXPERTS_ROTATION_KEY: None})
        return super().get_checkpoint_weight_mapper() | rotations | self.experts_mapper


CONFIGS = {
    "gpt_oss_mxfp4": Fp4gemmGptOssConfig,
    "mxfp4": Fp4gemmMxfp4Config,
    "deepseek_v4_fp8": Fp4gemmDeepseekV4Config,
    "compressed-tensors": Fp4gemmCompressedTensorsConfig,
    "quark": Fp4gemmQuarkConfig,
}


def register_configs() -> None:
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
