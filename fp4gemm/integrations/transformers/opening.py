"""`from_pretrained` on an MXFP4 checkpoint.

The parameters that we supply are taken out of the empty model and their keys hidden, so that transformers
loads all the rest as usual. Then the MXFP4 layers are swapped in.
"""

import copy
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.integrations.transformers.base import SwappingQuantizer
from fp4gemm.integrations.transformers.checkpoints.folders import read_tensors
from fp4gemm.integrations.transformers.checkpoints.reading import Reader
from fp4gemm.integrations.transformers.checkpoints.schemes import read_scheme
from fp4gemm.integrations.transformers.quantizer import Fp4GemmConfig, give_quantizer
from fp4gemm.nn.float_layers import counterpart, put_in_place, weight_names

METHOD = "fp4gemm-checkpoint"
_HIDDEN = "read_by_fp4gemm"


@register_quantization_config(METHOD)
class CheckpointConfig(QuantizationConfigMixin):
    """What `load_config` leaves in a config: `scheme` has `read_scheme`'s arguments. `load` adds the rest."""

    def __init__(self, quant_method: str, scheme: list[Any], folder: str = "", device: str = "") -> None:
        self.quant_method, self.scheme, self.folder, self.device = quant_method, scheme, folder, device

    def get(self, name: str, default: Any = None) -> Any:
        """`from_pretrained` takes it for the mapping in a config.json."""
        return vars(self).get(name, default)

    def to_dict(self) -> dict[str, Any]:
        """The checkpoint's own, so that saving the config leaves that as it was."""
        return copy.deepcopy(self.scheme[0])


@register_quantizer(METHOD)
class CheckpointQuantizer(SwappingQuantizer):
    model: Any = None

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.model, self.options = model, options

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        """The first moment at which both the empty model and its renamings are known."""
        if self.model is None:
            return conversions
        config, files = self.quantization_config, self.options.get("checkpoint_files")
        tensors = read_tensors(Path(files[0]).parent if files else Path(config.folder))
        if config.folder:
            _refuse_huge_sizes(self.model, tensors)
        self.reader = reader = Reader(self.model, conversions, read_scheme(*config.scheme), tensors)
        self.layers, self.our_keys = dict(reader.layers()), set(reader.supplies)
        if not self.layers:
            raise ValueError("it holds no MXFP4 layer")
        self.validate_environment(**self.options)
        if reader.expanded:
            warnings.warn(
                f"{len(reader.expanded)} FP8 matrices, such as {reader.expanded[0]}, are expanded to "
                f"{self.model.config.dtype}, so they take more memory than in the checkpoint",
                stacklevel=1,
            )
        if type(self.model).__name__ in (self.model.config.architectures or ()) or config.folder:
            self.unused = reader.take_unused()
        if config.folder:
            self._check_sizes()
        self._keep_float32_biases()
        for key, supply in reader.supplies.items():
            self._stand_aside(key, packed=supply.settings is not None)
        self.model._keys_to_ignore_on_load_unexpected = {
            *(self.model._keys_to_ignore_on_load_unexpected or ()),
            _HIDDEN,
        }
        hide = _Hide({reader.routes[key].renamed for key in reader.taken})
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        return [*(each for each in conversions if each not in converters), hide, *converters]

    def _check_sizes(self) -> None:
        """transformers would first make a tensor of whatever size the config says."""
        tensors, shapes = self.reader.tensors, self.reader.shapes
        for key in tensors.keys() - self.reader.taken:
            target, converter = self.reader.routes[key][1:3]
            if target and not converter and tensors[key].shape != shapes[target]:
                raise ValueError(
                    f"{target} has shape {list(tensors[key].shape)}; this model needs {list(shapes[target])}"
                )

    def _keep_float32_biases(self) -> None:
        """The kernels add them in fp32, whatever the model's dtype."""
        for key, tensor in self.reader.tensors.items():
            target = self.reader.routes[key].target or ""
            if (
                tensor.dtype == torch.float32
                and target.endswith("bias")
                and target.rpartition(".")[0] in self.layers
            ):
                bias = self.model.get_parameter(target)
                bias.data = bias.data.float()

    def _stand_aside(self, key: str, packed: bool) -> None:
        """Leaves a plain meta tensor, which nothing loads, and a buffer that claims its room on a device."""
        name, _, leaf = key.rpartition(".")
        module = self.model.get_submodule(name)
        outline = module._parameters.pop(leaf).detach()
        outline._is_hf_initialized = True
        setattr(module, leaf, outline)
        size = outline.numel() // 2 + outline.numel() // BLOCK if packed else outline.nbytes
        module.register_buffer(f"{leaf}_room", torch.empty(size, dtype=torch.uint8, device="meta"), False)
        if self.model.all_tied_weights_keys.pop(key, None) and module is self.model.get_output_embeddings():
            for config in (self.model.config, self.model.config.get_text_config()):
                config.tie_word_embeddings = False

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        self.check_shapes(model)
        packed: dict[str, dict[str, MXFP4Tensor]] = defaultdict(dict)
        names_of = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            names_of[module].append(name)
        # Floats first, as a layer's biases may be among them.
        for key, supply in sorted(
            self.reader.supplies.items(), key=lambda item: item[1].settings is not None
        ):
            name, _, leaf = key.rpartition(".")
            module = model.get_submodule(name)
            device = module._buffers.pop(f"{leaf}_room").device
            parts: list[Tensor] = [
                part.to(self.quantization_config.device or device) for part in supply.read()
            ]
            if supply.settings is None:
                keep = name in self.layers and parts[0].dtype == torch.float32
                setattr(
                    module, leaf, nn.Parameter(parts[0] if keep else parts[0].to(getattr(module, leaf).dtype))
                )
                continue
            packed[name][leaf] = MXFP4Tensor.from_packed(*parts, rotation=supply.settings.rotation)
            if len(packed[name]) == len(names := weight_names(module)):
                layer = counterpart(
                    module, [*map(packed.pop(name).__getitem__, names)], *supply.settings.activations
                )
                put_in_place(model, names_of[module], layer.requires_grad_(False))
        usual = Counter(self.layers.values()).most_common(1)[0][0]
        config = Fp4GemmConfig(
            usual.activations.precision, rounding=usual.activations.rounding, rotation=usual.rotation
        )
        config.stored = self.quantization_config.scheme[0]
        give_quantizer(model, config, self.unused)
        self.model = None
        return model


def _refuse_huge_sizes(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    most = 2 * sum(each.nbytes for each in tensors.values())
    for key, each in model.state_dict().items():
        if each.numel() > most:
            raise ValueError(f"its config gives {key} the shape {list(each.shape)}, more than its files hold")


class _Hide(WeightRenaming):
    """Gives some keys a name that the model is told to ignore."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self.keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _HIDDEN if source_key in self.keys else source_key, None
