"""Takes the batches through a model one block at a time, and rounds each block once they have all passed."""

from collections import defaultdict
from collections.abc import Generator, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.nn.calibration.batches import Batch
from fp4gemm.nn.calibration.lockstep import Pass, in_lockstep
from fp4gemm.nn.calibration.observers import Observer

Device = torch.device | str | int


def calibrate(
    model: nn.Module,
    layers: list[str],
    batches: list[Batch],
    rounding: Rounding,
    rotation: int | None,
    device: Device | None,
    work_device: Device | None,
    uncalibrated: dict[str, str],
) -> Generator[tuple[str, list[MXFP4Tensor]], None, None]:
    """Yields each layer's name and rounded weights, for the caller to put in place before it asks again.

    Every block sees what the float blocks before it gave, so the weights suit all three precisions.
    """
    pending = defaultdict(list)
    for name in layers:
        pending[_block_of(model, name)].append(name)
    # A head that stays as it is would only compute logits that nobody reads.
    head = getattr(model, "get_output_embeddings", lambda: None)()
    ends = [name for name, module in model.named_modules() if module is head and name not in layers]
    ends = [name for name in ends if _block_of(model, name) not in pending]
    blocks = [*pending, *ends]

    with _in_eval_mode(model), in_lockstep(model, blocks, batches) as lockstep:
        while pending:
            arrived = {each.waiting.block for each in lockstep.passes if each.waiting}
            # Blocks that no batch reaches, such as a vision tower on text, come last.
            block = min(arrived, key=blocks.index) if arrived else next(iter(pending))
            passes = [each for each in lockstep.passes if each.waiting and each.waiting.block == block]
            if block in ends:
                for each in passes:
                    each.abandon()
                continue
            names, observer = pending.pop(block, []), Observer(rounding, rotation, uncalibrated)
            home = _device_of(model.get_submodule(block)) if device is None else device
            model.get_submodule(block).to(work_device)
            _run_block(model, block, names, passes, observer, work_device, resume=bool(pending))
            lockstep.let_through(block)
            yield from observer.rounded(model, names)
            model.get_submodule(block).to(home)
            lockstep.hold_at(block)


def _block_of(model: nn.Module, layer: str) -> str:
    """The outermost member of a list of modules that holds the layer, or else the layer itself."""
    parts = layer.split(".")
    for depth, part in enumerate(parts, 1):
        name = ".".join(parts[:depth])
        if part.isdecimal() and not isinstance(model.get_submodule(name), nn.ModuleList | nn.ModuleDict):
            return name
    return layer


@torch.no_grad()
def _run_block(
    model: nn.Module,
    block: str,
    layers: list[str],
    passes: list[Pass],
    observer: Observer,
    work_device: Device | None,
    resume: bool,
) -> None:
    def see(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The experts' keywords sort into the order of their signature.
        observer.see(name, layer, [*args, *(kwargs[key] for key in sorted(kwargs))], each.batch.real)

    module = model.get_submodule(block)
    with ExitStack() as stack:
        stack.enter_context(_Float32OnCpu())
        for name in layers:
            if name != block:
                hook = model.get_submodule(name).register_forward_pre_hook(
                    partial(see, name), with_kwargs=True
                )
                stack.enter_context(hook)
        for each in passes:
            assert each.waiting is not None
            _, args, kwargs = each.waiting
            origin = next((arg.device for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)), None)
            args, kwargs = _moved(args, work_device), _moved(dict(kwargs), work_device)
            if block in layers:
                see(block, module, args, kwargs)
                if not resume:
                    continue
            # The pass has already run the block's own hooks, so this is not `module(...)`.
            result = module.forward(*args, **kwargs)
            if resume:
                each.resume(result if work_device is None else _moved(result, origin))


class _Float32OnCpu(TorchFunctionMode):
    """Most CPUs multiply 16-bit matrices many times slower than they convert and multiply them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.functional.linear, torch.addmm) and args[0].is_cpu and args[0].element_size() == 2:
            wide = (each if each is None else each.float() for each in args)
            kwargs = {
                key: each.float() if isinstance(each, Tensor) else each
                for key, each in (kwargs or {}).items()
            }
            return function(*wide, **kwargs).to(args[0].dtype)
        return function(*args, **kwargs or {})


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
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
