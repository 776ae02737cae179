"""A transformers model whose blocks have their weights only while they are in use."""

import copy
import ctypes
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fp4gemm.integrations.transformers.checkpoints.configs import model_class
from fp4gemm.integrations.transformers.converting.placement import Placement
from fp4gemm.nn.calibration.blocks import block_of
from fp4gemm.nn.float_layers import is_plain_linear
from fp4gemm.nn.fused_experts import is_fused_experts

# glibc keeps what one block frees, in holes that the next does not fit.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", int) if sys.platform == "linux" else int


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """On the meta device, with the dtypes that `from_pretrained` would give it."""
    with torch.device("meta"):
        model = model_class(config)._from_config(copy.deepcopy(config), dtype=dtype)
    in_fp32 = [*(model._keep_in_fp32_modules_strict or ())]
    in_fp32 += model._keep_in_fp32_modules or () if dtype == torch.float16 else ()
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(each.replace("*", ".*"), key) for each in in_fp32):
            tensor.data = tensor.data.float()
    return model.eval().requires_grad_(False)


def blocks_of(model: nn.Module, layers: Iterable[str]) -> list[str]:
    """In the model's order: lists' members that hold linear layers, and those layers outside any list."""
    wanted = {block_of(model, name) for name in layers}
    for name, module in model.named_modules():
        if (is_plain_linear(module) or is_fused_experts(module)) and block_of(model, name) != name:
            wanted.add(block_of(model, name))
    return [name for name, _ in model.named_modules(remove_duplicate=False) if name in wanted]


class Blockwise:
    """Fills an empty model. Whatever lies outside its blocks, such as embeddings and buffers, stays loaded.

    An absent weight is one NaN, broadcast: model code may ask its device, and any use of its values shows.
    """

    def __init__(self, placement: Placement, blocks: list[str], device: torch.device) -> None:
        self.model, self.placement, self.blocks, self.device = placement.model, placement, blocks, device
        self._keys: dict[str, list[str]] = defaultdict(list)
        self._visitors: dict[str, int] = defaultdict(int)
        self._make_computed_tensors()
        streamed, resident = set(blocks), []
        for key, tensor in self.model.state_dict(keep_vars=True).items():
            block = block_of(self.model, key.rpartition(".")[0])
            if key in placement.missing:
                continue
            if block in streamed and isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                self._keys[block].append(key)
                self._set(key, self._absent(tensor))
            else:
                resident.append(key)
        self._load(resident)

    def _make_computed_tensors(self) -> None:
        """Those that no checkpoint holds, such as rotary frequencies, as `from_pretrained` makes them."""
        saved = self.model.state_dict(keep_vars=True)
        computed = [key for key, _ in self.model.named_buffers(remove_duplicate=False) if key not in saved]
        computed += self.placement.missing
        for tensor in saved.values():
            tensor._is_hf_initialized = True
        for key in computed:
            self._set(key, torch.zeros_like(self._get(key), device="cpu"))
        self.model.initialize_weights()
        for key in computed:
            self._set(key, self._get(key).to(self.device))

    @contextmanager
    def visit(self, block: str) -> Iterator[None]:
        """Visits may be nested."""
        self._visitors[block] += 1
        try:
            if self._visitors[block] == 1:
                self.bring(block)
            yield
        finally:
            self._visitors[block] -= 1
            if not self._visitors[block]:
                self.release(block)

    def bring(self, block: str) -> None:
        self._load(self._keys[block])

    def release(self, block: str) -> None:
        for key in self._keys[block]:
            self._set(key, self._absent(self._get(key)))
        _trim_heap(0)

    @contextmanager
    def whole(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(self.visit(block))
            yield

    @torch.no_grad()
    def __call__(self, **inputs: Any) -> Any:
        """The model's result, with each block loaded as it is reached."""

        def visiting(block: str) -> Any:
            def forward(*args: Any, **kwargs: Any) -> Any:
                with self.visit(block):
                    # A layer outside any list is its own block, and the visit may have replaced it.
                    module = self.model.get_submodule(block)
                    return type(module).forward(module, *args, **kwargs)

            return forward

        modules = {self.model.get_submodule(block): block for block in reversed(self.blocks)}
        try:
            for module, block in modules.items():
                vars(module)["forward"] = visiting(block)
            return self.model(**inputs)
        finally:
            for module in modules:
                vars(module).pop("forward", None)

    def _load(self, keys: list[str]) -> None:
        takers = defaultdict(list)
        for key in keys:
            takers[self.placement.twins.get(key, key)].append(key)
        stored = [key for key in takers if key in self.placement.groups]
        for stored_key, values in self.placement.read(stored, self.device):
            for key in takers[stored_key]:
                self._set(key, values)

    def _absent(self, like: Tensor) -> Tensor:
        return torch.full((), torch.nan, dtype=like.dtype, device=self.device).expand(like.shape)

    def _get(self, key: str) -> Tensor:
        name, _, leaf = key.rpartition(".")
        return getattr(self.model.get_submodule(name), leaf)

    def _set(self, key: str, values: Tensor) -> None:
        name, _, leaf = key.rpartition(".")
        is_parameter = isinstance(self._get(key), nn.Parameter)
        setattr(self.model.get_submodule(name), leaf, nn.Parameter(values, False) if is_parameter else values)
