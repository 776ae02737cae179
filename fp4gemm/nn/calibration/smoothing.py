"""Smoothing (Xiao et al., arXiv 2211.10438), which evens out the channels of an input that is to be rounded.

Each channel is divided by a scale and its weight column multiplied by it. The division is folded into the
norm or the up projection before the layer, so no kernel or format changes. No model's structure is assumed:
a fold is tried on the real block with powers of two, and kept only if every result stays as it was.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fp4gemm.nn.float_layers import is_plain_linear, k_last, weight_names
from fp4gemm.nn.fused_experts import is_fused_experts

# Powers of two are exact but for fp16's subnormals. A wrong fold moves results by tens of percent.
_TOLERANCE = 1e-3
_LARGEST_SCALE = 32.0


@dataclass(eq=False)
class Fold:
    """`source`'s last `width` outputs are divided, and the weight columns of its `readers` multiplied."""

    source: str
    readers: list[str]
    width: int
    offset: int = 0  # 1 for a norm that multiplies by 1 + weight, as Gemma's does
    squares: Any = 0.0
    peaks: Any = None
    tokens: int = 0

    def see(self, given: Tensor, typical: Tensor | None) -> None:
        """`typical` marks the tokens that count, where this input has a row for each."""
        x = given.reshape(-1, self.width).float()
        if len(x):
            peaks = x.abs().amax(0) / torch.finfo(given.dtype).max
            self.peaks = peaks if self.peaks is None else peaks.maximum(self.peaks)
        if typical is not None and len(typical) == len(x):
            x = x[typical.to(x.device)]
        self.squares, self.tokens = self.squares + x.square().sum(0), self.tokens + len(x)

    def parameters(self, model: nn.Module) -> list[str]:
        own = [f"{self.source}.{leaf}" for leaf, _ in model.get_submodule(self.source).named_parameters()]
        return own + [f"{name}.{weight_names(model.get_submodule(name))[0]}" for name in self.readers]


class _Call(NamedTuple):
    name: str
    input: Any
    output: Any


def typical_tokens(hidden: Tensor | None, real: Tensor | None) -> Tensor | None:
    """Not padding, and not a sequence's first token, whose massive activations would rule the scales."""
    if hidden is None or hidden.dim() != 3:
        return real
    shape = hidden.shape[:2]
    real = real.view(shape) if real is not None and len(real) == shape.numel() else torch.ones(shape).bool()
    return (real & (real.cumsum(1) > 1)).flatten()


def find_folds(
    model: nn.Module, block: str, layers: Collection[str], fixed: Collection[str], run: Callable[[], Any]
) -> list[Fold]:
    """The folds that leave `run()`, a call of the block, as it is. None touches a parameter in `fixed`."""
    expected, folds = _traced(model, block, run), []
    for alternatives in _candidates(model, expected[:-1], layers):
        allowed = (fold for fold in alternatives if not any(key in fixed for key in fold.parameters(model)))
        for fold in allowed:
            probe = torch.where(torch.arange(fold.width) % 3 == 0, 1.0, 0.5)
            probe = probe.where(_representable(model, fold, probe).cpu() == probe, 1.0)
            if (probe != 1).any():
                with _restoring(model, fold):
                    _apply(model, fold, probe)
                    found = _traced(model, block, run)
                if _agree(expected, found, but_for=fold.source):
                    folds.append(fold)
                    break
    return folds


def smooth(model: nn.Module, folds: list[Fold]) -> list[tuple[Fold, Tensor]]:
    """Changes the float weights. Returns each fold that was made, with the scales that divide its input."""
    chosen = [(fold, _scales(model, fold)) for fold in folds if fold.tokens]
    made = [(fold, _representable(model, fold, each)) for fold, each in chosen if each.isfinite().all()]
    for fold, scales in made:
        _apply(model, fold, scales)
    return made


def _scales(model: nn.Module, fold: Fold) -> Tensor:
    """The square root of each channel's RMS over its weight column's, which evens out both."""
    layers = [model.get_submodule(name) for name in fold.readers]
    weights = [k_last(layer, _weight_of(layer)) for layer in layers]
    matrices = (matrix for weight in weights for matrix in (weight if weight.dim() == 3 else [weight]))
    columns = torch.stack([matrix.float().square().sum(0) for matrix in matrices]).sum(0)
    logs = ((fold.squares / fold.tokens).clamp(min=1e-10).log() - (columns + 1e-20).log()) / 4
    scales = (logs - logs.median()).exp().clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)
    # No value that was seen comes within a factor of 16 of overflowing, unless it was already there.
    return scales.maximum((16 * fold.peaks).clamp(max=1))


def _representable(model: nn.Module, fold: Fold, scales: Tensor) -> Tensor:
    """The nearest scales for which a norm's new weight needs no rounding."""
    weight = _weight_of(model.get_submodule(fold.source))
    if weight.dim() > 1:
        return scales
    gain = weight.float() + fold.offset
    nearest = gain / ((gain / scales.to(gain.device) - fold.offset).to(weight.dtype).float() + fold.offset)
    return nearest.where(nearest.isfinite() & (nearest > 0), 1.0)


def _apply(model: nn.Module, fold: Fold, scales: Tensor) -> None:
    """Parameters get new data, as the old may be shared with a state dict that the caller kept."""
    source = model.get_submodule(fold.source)
    for leaf, parameter in source.named_parameters():
        values, offset = parameter.detach().float().clone(), fold.offset if leaf == "weight" else 0
        rows = k_last(source, values).T if values.dim() == 2 else values
        rows[..., -fold.width :].add_(offset).div_(scales.to(values.device)).sub_(offset)
        parameter.data = values.to(parameter.dtype)
    for layer in map(model.get_submodule, fold.readers):
        weight = _weight_of(layer)
        scaled = torch.empty_like(weight)
        pairs = zip(weight, scaled, strict=True) if weight.dim() == 3 else [(weight, scaled)]
        for old, new in pairs:
            k_last(layer, new).copy_(k_last(layer, old) * scales.to(weight.device))
        getattr(layer, weight_names(layer)[0]).data = scaled


def _weight_of(module: nn.Module) -> Tensor:
    return getattr(module, weight_names(module)[0]).detach()


@contextmanager
def _restoring(model: nn.Module, fold: Fold) -> Iterator[None]:
    saved = [(each, each.data) for each in map(model.get_parameter, fold.parameters(model))]
    try:
        yield
    finally:
        for parameter, data in saved:
            parameter.data = data


def _traced(model: nn.Module, block: str, run: Callable[[], Any]) -> list[_Call]:
    """Each call of a module with parameters of its own, as it ends, and last the block's."""
    calls: list[_Call] = []

    def note(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        calls.append(_Call(name, next(iter((*args, *kwargs.values())), None), output))

    with ExitStack() as stack:
        for name, module in model.get_submodule(block).named_modules(prefix=block):
            if name != block and any(True for _ in module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        result = run()
    return [*calls, _Call(block, None, result)]


def _agree(expected: list[_Call], found: list[_Call], but_for: str) -> bool:
    """Every module counts: a sparse attention's indexer changes nothing further on, until texts are long."""
    ours, theirs = (
        [
            torch.atleast_1d(each)
            for call in calls
            for each in tree_leaves(call.output)
            if call.name != but_for and isinstance(each, Tensor)
        ]
        for calls in (expected, found)
    )
    return [each.shape for each in ours] == [each.shape for each in theirs] and all(
        torch.equal(a, b)
        or bool(((a.float() - b.float()).norm(dim=-1) <= _TOLERANCE * a.float().norm(dim=-1)).all())
        for a, b in zip(ours, theirs, strict=True)
    )


def _candidates(model: nn.Module, calls: list[_Call], layers: Collection[str]) -> Iterator[list[Fold]]:
    """For each input that layers read, the folds that might make it, the likeliest first."""
    calls, fed = list({call.name: call for call in calls}.values()), set[str]()
    for call in calls:
        if _is_norm(module := model.get_submodule(call.name)):
            readers = [each.name for each in calls if _is_view(each.input, call.output)]
            routers = [name for name in readers if name not in layers and _is_router(model, name)]
            readers = [name for name in readers if name in layers]
            fed.update(readers)
            if readers and (width := len(_weight_of(module))) == call.output.shape[-1]:
                yield [Fold(call.name, readers + routers, width, offset) for offset in (0, 1)]
    linear = [
        call for call in calls if call.name in layers and is_plain_linear(model.get_submodule(call.name))
    ]
    for index, call in enumerate(linear):
        parent, width = call.name.rpartition(".")[0], call.input.shape[-1]
        # Values are left alone: they reach other layers through the cache, where no trial can follow.
        if call.name not in fed and "attention" not in type(model.get_submodule(parent)).__name__.lower():
            yield [
                Fold(each.name, [call.name], width)
                for each in reversed(linear[:index])
                if each.name.rpartition(".")[0] == parent and each.output.shape[-1] in (width, 2 * width)
            ]


def _is_norm(module: nn.Module) -> bool:
    shapes = {leaf: each.shape for leaf, each in module.named_parameters()}
    return shapes.keys() - {"bias"} == {"weight"} and {*shapes.values()} == {shapes["weight"][:1]}


def _is_view(given: object, output: object) -> bool:
    return (
        isinstance(given, Tensor)
        and isinstance(output, Tensor)
        and (given.data_ptr(), given.numel()) == (output.data_ptr(), output.numel())
        and given.shape[-1:] == output.shape[-1:]
    )


def _is_router(model: nn.Module, name: str) -> bool:
    """It stays in floats, and reads what its experts read."""
    parent, _, leaf = name.rpartition(".")
    weight = getattr(model.get_submodule(name), "weight", None)
    beside_experts = any(map(is_fused_experts, model.get_submodule(parent).children()))
    return (
        leaf in ("gate", "router")
        and beside_experts
        and isinstance(weight, nn.Parameter)
        and weight.dim() == 2
    )
