"""Takes the batches through a model one block at a time, and rounds each block once they have all passed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.nn.calibration.batches import Batch
from fp4gemm.nn.calibration.lockstep import Pass, in_lockstep
from fp4gemm.nn.calibration.observers import Observer
from fp4gemm.nn.calibration.smoothed import is_marked, mark_smoothed
from fp4gemm.nn.calibration.smoothing import Fold, find_folds, smooth, typical_tokens
from fp4gemm.nn.calibration.wide_products import Float32OnCpu

Device = torch.device | str | int
Rounded = Iterator[tuple[str, list[MXFP4Tensor]]]


@dataclass
class Calibrator:
    """Every block sees what the float blocks before it gave, so the weights suit all three precisions."""

    model: nn.Module
    rounding: Rounding
    rotation: int | None
    work_device: Device | None = None
    smooth: bool = False
    # Parameters that smoothing must leave as they are.
    fixed: Collection[str] = ()
    # Filled in as it goes: what was rounded to nearest and why, and the module before each smoothed one.
    uncalibrated: dict[str, str] = field(default_factory=dict)
    smoothed: dict[str, str] = field(default_factory=dict)

    def blocks(
        self,
        layers: list[str],
        batches: list[Batch],
        visit: Callable[[str], AbstractContextManager[object]],
        others: Sequence[str] = (),
    ) -> Generator[tuple[str, Rounded], None, None]:
        """Yields each block that holds any of the layers, with their rounded weights, to be taken at once.

        A block is run and rounded inside `visit(block)`. So are `others`, whether or not they hold a layer.
        """
        model, pending = self.model, defaultdict(list)
        for name in layers:
            pending[block_of(model, name)].append(name)
        # A head that stays as it is would only compute logits that nobody reads.
        head = getattr(model, "get_output_embeddings", lambda: None)()
        ends = [name for name, module in model.named_modules() if module is head and name not in layers]
        ends = [name for name in ends if block_of(model, name) not in pending]
        blocks = list(dict.fromkeys([*others, *pending, *ends]))
        names_of = list(model.named_parameters(remove_duplicate=False))
        uses = Counter(id(each) for _, each in names_of)
        fixed = {*self.fixed, *(key for key, each in names_of if uses[id(each)] > 1)}
        del names_of

        with in_eval_mode(model), in_lockstep(model, blocks, batches) as lockstep:
            while pending:
                arrived = {each.waiting.block for each in lockstep.passes if each.waiting}
                # Blocks that no batch reaches, such as a vision tower on text, come last.
                block = min(arrived, key=blocks.index) if arrived else next(iter(pending))
                passes = [each for each in lockstep.passes if each.waiting and each.waiting.block == block]
                if block in ends:
                    for each in passes:
                        each.abandon()
                    continue
                names = pending.pop(block, [])
                with visit(block):
                    observer = self._observe(block, names, passes, fixed, resume=bool(pending))
                    lockstep.let_through(block)
                    if names:
                        yield block, observer.rounded(model, names)
                lockstep.hold_at(block)

    @torch.no_grad()
    def _observe(
        self, block: str, layers: list[str], passes: list[Pass], fixed: Collection[str], resume: bool
    ) -> Observer:
        model, observer = self.model, Observer(self.rounding, self.rotation, self.uncalibrated)
        module, folds = model.get_submodule(block), list[Fold]()

        def see(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # The experts' keywords sort into the order of their signature.
            inputs = [*args, *(kwargs[key] for key in sorted(kwargs))]
            observer.see(name, layer, inputs, each.batch.real)
            for fold in folds:
                if fold.readers[0] == name:
                    fold.see(inputs[0], typical_tokens(hidden, each.batch.real))

        def trial() -> Any:
            args, kwargs = tree_map_only(Tensor, Tensor.clone, self._arguments(passes[0]))
            return module.forward(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(Float32OnCpu())
            if self.smooth and passes and layers and block not in layers:
                folds = find_folds(model, block, layers, fixed, trial)
            for name in layers:
                if name != block:
                    hook = partial(see, name)
                    stack.enter_context(
                        model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
                    )
            for each in passes:
                assert each.waiting is not None
                given = (*each.waiting.args, *each.waiting.kwargs.values())
                hidden = next((arg for arg in given if isinstance(arg, Tensor)), None)
                args, kwargs = self._arguments(each)
                if block in layers:
                    see(block, module, args, kwargs)
                    if not resume:
                        continue
                # The pass has already run the block's own hooks, so this is not `module(...)`.
                result = module.forward(*args, **kwargs)
                if resume:
                    stays = self.work_device is None or hidden is None
                    each.resume(result if stays else _moved(result, hidden.device))  # type: ignore[union-attr]
        # Only now, so that later blocks get the same inputs from a run that resumes after this one.
        for fold, scales in smooth(model, folds):
            observer.divide_inputs(fold.readers, scales)
            self.smoothed |= dict.fromkeys(fold.readers, fold.source)
        return observer

    def _arguments(self, each: Pass) -> tuple[tuple[Any, ...], dict[str, Any]]:
        assert each.waiting is not None
        return _moved(each.waiting.args, self.work_device), _moved(
            dict(each.waiting.kwargs), self.work_device
        )


def calibrate(
    model: nn.Module,
    layers: list[str],
    batches: list[Batch],
    rounding: Rounding,
    rotation: int | None,
    device: Device | None,
    work_device: Device | None,
    uncalibrated: dict[str, str],
    smooth: bool,
) -> Generator[tuple[str, list[MXFP4Tensor]], None, None]:
    """Yields each layer's name and rounded weights, for the caller to put in place before it asks again."""

    @contextmanager
    def visit(block: str) -> Iterator[None]:
        home = _device_of(model.get_submodule(block)) if device is None else device
        model.get_submodule(block).to(work_device)
        yield
        model.get_submodule(block).to(home)

    calibrator = Calibrator(model, rounding, rotation, work_device, smooth, uncalibrated=uncalibrated)
    with closing(calibrator.blocks(layers, batches, visit)) as blocks:
        for _, rounded in blocks:
            # At once, so that a conversion which is interrupted leaves it marked.
            if calibrator.smoothed and not is_marked(model):
                mark_smoothed(model)
            yield from rounded


def block_of(model: nn.Module, layer: str) -> str:
    """The outermost member of a list of modules that holds the layer, or else the layer itself."""
    parts = layer.split(".")
    for depth, part in enumerate(parts, 1):
        name = ".".join(parts[:depth])
        if part.isdecimal() and not isinstance(model.get_submodule(name), nn.ModuleList | nn.ModuleDict):
            return name
    return layer


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    training = [name for name, module in model.named_modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for name in training:
            model.get_submodule(name).training = True


def _device_of(module: nn.Module) -> torch.device:
    return next(each for tensors in (module.parameters(), module.buffers()) for each in tensors).device


def _moved(value: Any, device: Device | None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) in (tuple, list) and device is not None:
        return type(value)(_moved(each, device) for each in value)
    if isinstance(value, MutableMapping) and device is not None:
        # In place, as blocks hand keys and values to later ones in a shared dict.
        for key in list(value):
            value[key] = _moved(value[key], device)
    return value
