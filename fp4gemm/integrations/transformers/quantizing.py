"""`from_pretrained(name, quantization_config=Fp4GemmConfig())`, which quantises each weight as it is read."""

import copy
import ctypes
import mmap
import sys
from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantizer

from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.integrations.transformers.base import SwappingQuantizer
from fp4gemm.integrations.transformers.quantizer import Fp4GemmConfig, give_quantizer
from fp4gemm.nn.conversion import Measures, begin_report, measure, summarise
from fp4gemm.nn.float_layers import counterpart, k_last, put_in_place, weight_names
from fp4gemm.nn.selection import select

__all__ = ["Fp4GemmConfig", "give_quantizer"]


@register_quantizer("fp4gemm")
class Fp4GemmQuantizer(SwappingQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        config = self.quantization_config = copy.copy(self.quantization_config)
        config.stored = None  # it may come from another model
        selection = select(model, config.exclude, include_head=config.include_head)
        self.layers, self.report = selection.layers, begin_report(selection)
        self.our_keys = {
            f"{name}.{each}"
            for names in self.layers
            for name in names
            for each in weight_names(model.get_submodule(name))
        }
        self.packed: dict[str, tuple[MXFP4Tensor, Measures]] = {}
        self.reads_safetensors = str((options.get("checkpoint_files") or [""])[0]).endswith(".safetensors")
        self.validate_environment(**options)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self.our_keys

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 / 2 + 1 / BLOCK if param_name in self.our_keys else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def keep_quantized(self, model: Any, key: str, values: Tensor) -> Tensor:
        """Returns a stand-in that takes no memory, for the float layer to hold until it is swapped."""
        name, _, leaf = key.rpartition(".")
        layer, config = model.get_submodule(name), self.quantization_config
        if values.shape != (needed := getattr(layer, leaf).shape):
            raise ValueError(f"{key} has shape {list(values.shape)}; this model needs {list(needed)}")
        weight = k_last(layer, values)
        packed = quantize(weight, rounding=config.rounding, rotation=config.rotation)
        self.packed[key] = packed, measure(weight, packed)
        if self.reads_safetensors:
            _release_pages(values)
        return values.new_zeros(()).expand(values.shape)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        self.check_shapes(model)
        config = self.quantization_config
        for names in self.layers:
            layer = model.get_submodule(names[0])
            keys = [[f"{name}.{each}" for name in names] for each in weight_names(layer)]
            found = [next(filter(None, map(self.packed.get, each)), None) for each in keys]
            if not any(found):
                self.report.skipped[names[0]] = (
                    "the checkpoint lacks it, so it is new and there to be trained"
                )
            elif not all(found):
                raise ValueError(f"the tensor {keys[found.index(None)][0]} is missing")
            else:
                packed, measures = zip(*filter(None, found), strict=True)
                layer = counterpart(layer, packed, config.precision, config.rounding)
                layer.batch_invariant = config.batch_invariant
                put_in_place(model, names, layer)
                self.report.converted.append(summarise(names[0], measures))
                for key in (key for each in keys for key in each):
                    self.packed.pop(key, None)
        self.our_keys, model.conversion_report = set(), self.report
        give_quantizer(model, config)


class _Quantize(ConversionOps):
    def __init__(self, quantizer: Fp4GemmQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any, **options: Any) -> dict[str, Tensor]:
        tensors = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        return {
            key: self.quantizer.keep_quantized(model, key, values)
            if key in self.quantizer.our_keys
            else values
            for key, values in tensors.items()
        }


def _release_pages(tensor: Tensor) -> None:
    """transformers maps the files, so every page that was read would stay resident until the load ends.

    Nothing reads this tensor again, and only the pages that lie wholly inside it are given up.
    """
    if sys.platform == "linux" and tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
