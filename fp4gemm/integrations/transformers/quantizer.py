"""The config and the quantiser that a model with MXFP4 layers carries, however it came by them.

From these, transformers, PEFT and Trainer learn that it is quantised, and how to save and dequantise it.
"""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4gemm.format.rotation import check_rotation
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.integrations.transformers.checkpoints.destinations import check_destination, holds_weights
from fp4gemm.integrations.transformers.checkpoints.folders import replacing
from fp4gemm.integrations.transformers.checkpoints.schemes import ROUNDING_KEY
from fp4gemm.integrations.transformers.checkpoints.stored_layers import Unused
from fp4gemm.integrations.transformers.checkpoints.writing import checkpoint_of
from fp4gemm.nn.calibration.smoothed import SMOOTHED_KEY, mark_smoothed
from fp4gemm.nn.float_forms import Conv1DAsLinear, FloatForm, turn_into
from fp4gemm.nn.float_layers import remember_form
from fp4gemm.nn.packed import PackedModule
from fp4gemm.ops.checks import check_options


@register_quantization_config("fp4gemm")
class Fp4GemmConfig(QuantizationConfigMixin):
    """For `from_pretrained`: rounds a float model to MXFP4 as it loads, so that it is never held whole.

    The options are `convert`'s. The output layer is left alone unless `include_head` is set.
    Every model with MXFP4 layers carries one as `config.quantization_config`.
    """

    # The `quantization_config` of the checkpoint that the model came from or last went to. It is what a
    # config.json gets, so that saving the config alone leaves that checkpoint as it was.
    stored: dict[str, Any] | None = None
    batch_invariant = False

    def __init__(
        self,
        precision: str = "a16w4",
        *,
        rounding: Rounding | dict[str, str] = DEFAULT_ROUNDING,
        rotation: int | None = None,
        exclude: str | Iterable[str] = (),
        include_head: bool = False,
        batch_invariant: bool = False,
        quant_method: str = "fp4gemm",
    ) -> None:
        self.rounding = Rounding(**rounding) if isinstance(rounding, dict) else rounding
        check_options(precision, self.rounding, None)
        check_rotation(rotation)
        self.quant_method, self.precision, self.rotation = quant_method, precision, rotation
        self.exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self.include_head, self.batch_invariant = include_head, batch_invariant

    def to_dict(self) -> dict[str, Any]:
        if self.stored is not None:
            return copy.deepcopy(self.stored)
        options = {name: value for name, value in super().to_dict().items() if name != "stored"}
        return options | {"rounding": asdict(self.rounding)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fp4GemmConfig) and self.to_dict() == other.to_dict()


class _NoConversions(list[Any]):
    """Keeps `save_pretrained` from renaming tensors that already have their names on disk."""

    def __init__(self, earlier: list[Any] | None) -> None:
        self.earlier = earlier


class MXFP4Quantizer(HfQuantizer):
    quantization_config: Any
    is_trainable = is_compileable = True
    unused = Unused({}, {})

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        # Whatever transformers itself reads is floats, to be cast as usual and one at a time.
        super().__init__(quantization_config, pre_quantized=False)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """`save_pretrained` calls this before it writes anything, and then writes these and the config."""
        # It passes on none of its arguments, and only the folder tells whether saving would destroy a model.
        call = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
        if getattr(model, "_hf_peft_config_loaded", False):  # it writes only the adapter
            return call["state_dict"], {}
        if call["variant"] or call.get("distributed_checkpoint"):
            raise ValueError("an MXFP4 model is saved with no variant or distributed_checkpoint")
        folder, format = Path(call["save_directory"]), call["kwargs"].get("format")
        check_destination(folder, model)
        if call.get("save_on_this_rank", call["is_main_process"]) and holds_weights(folder):
            # transformers overwrites file by file, and leaves stale ones. After this it changes nothing.
            with replacing(folder) as staging:
                options = {name: call[name] for name in ("state_dict", "max_shard_size")}
                model.save_pretrained(staging, format=format, **options)
        if not has_mxfp4_layers(model):  # as after a merge
            self.remove_quantization_config(model)
            return call["state_dict"], {}

        conversions = getattr(model, "_weight_conversions", None)
        if isinstance(conversions, _NoConversions):
            conversions = conversions.earlier
        tensors, entries = checkpoint_of(model, conversions, format, call["state_dict"] or {}, self.unused)
        model._weight_conversions = _NoConversions(conversions)
        for stale in ROUNDING_KEY, "expert_dtype":
            vars(model.config).pop(stale, None)
        self.quantization_config.stored = entries.pop("quantization_config")
        vars(model.config).update(entries, quantization_config=self.quantization_config)
        return tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Each layer becomes the float one that it replaced. A `dtype` takes the place of the model's."""
        earlier_dtype = model.dtype
        layers = [each for each in model.modules() if isinstance(each, PackedModule)]
        for layer in layers:
            layer.check_can_become_floats()
        adapted = any(hasattr(each, "adapter_layer_names") for each in model.modules())
        for layer in layers:
            weights = {name: getattr(layer, name) for name in layer._stores}
            layer.become_floats(
                {name: each.dequantize(dtype or each.dtype) for name, each in weights.items()}
            )
            if not adapted:
                layer.requires_grad_()  # as a float model's are, unless PEFT froze them
        for layer in () if adapted else model.modules():
            if type(layer) is Conv1DAsLinear:
                sizes = {"nf": layer.out_features, "nx": layer.in_features}
                weight = nn.Parameter(layer.weight.detach().T.contiguous())
                turn_into(layer, FloatForm(Conv1D, sizes, {}), {"weight": weight, "bias": layer.bias})
        if dtype is not None:
            model.config.dtype = dtype
            for parameter in (each for each in model.parameters() if each.dtype == earlier_dtype):
                parameter.data = parameter.data.to(dtype)
        self.remove_quantization_config(model)
        return model

    def remove_quantization_config(self, model: Any) -> None:
        for part in _transformers_models(model):
            for name in ("hf_quantizer", "is_quantized", "quantization_method", "hqq_quantized"):
                vars(part).pop(name, None)
            for name in ("quantization_config", "_is_quantized", ROUNDING_KEY, "expert_dtype"):
                vars(part.config).pop(name, None)
            if isinstance(conversions := getattr(part, "_weight_conversions", None), _NoConversions):
                part._weight_conversions = conversions.earlier


def has_mxfp4_layers(model: nn.Module) -> bool:
    return any(isinstance(each, PackedModule) and each.settle() for each in list(model.modules()))


def _transformers_models(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, PreTrainedModel)]


def give_quantizer(
    model: nn.Module, config: Fp4GemmConfig | None = None, unused: Unused | None = None
) -> None:
    """To every transformers model in this one that has MXFP4 layers, as any of them may be saved."""
    for part in filter(has_mxfp4_layers, _transformers_models(model)):
        if type(getattr(part, "hf_quantizer", None)) is not MXFP4Quantizer:
            part.hf_quantizer = MXFP4Quantizer(copy.copy(config or Fp4GemmConfig()))
        if unused is not None and id(part) == id(model):
            part.hf_quantizer.unused = unused
        part.config._is_quantized = True
        part.is_quantized, part.quantization_method = True, "fp4gemm"
        # PEFT prepares a model for k-bit training only if it knows the method. Only PEFT reads this flag.
        part.hqq_quantized = True
        for name in ("save_pretrained", "num_parameters", "resize_token_embeddings"):
            vars(part).pop(name, None)  # release 0.1 pickled its own
        _recall_float_forms(part)
    # Parts may share a config, or have ones that are saved inside the whole model's.
    if whole := next(filter(has_mxfp4_layers, _transformers_models(model)), None):
        whole.config.quantization_config = whole.hf_quantizer.quantization_config
        if getattr(whole.config, SMOOTHED_KEY, False):
            mark_smoothed(whole)


def _recall_float_forms(model: Any) -> None:
    """For layers that were put in by hand, or pickled by release 0.1."""
    modules = model.named_modules()
    strangers = [
        n for n, each in modules if isinstance(each, PackedModule) and "float_form" not in vars(each)
    ]
    if strangers:
        with torch.device("meta"):
            outline = dict(type(model)(copy.deepcopy(model.config)).named_modules())
        for name in strangers:
            if (floats := outline.get(name.removesuffix(".base_layer"))) is not None:
                remember_form(model.get_submodule(name), floats)
