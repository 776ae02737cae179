"""Swaps a model's linear layers and experts for MXFP4 ones, one layer at a time."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp4gemm.format.layouts import row_chunks
from fp4gemm.format.rotation import check_rotation, rotate_blocks
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding, decode_blocks
from fp4gemm.format.tensor import MXFP4Tensor, describe, quantize
from fp4gemm.nn.calibration.batches import read_batches
from fp4gemm.nn.calibration.blocks import calibrate
from fp4gemm.nn.calibration.options import SelfCalibration, should_smooth
from fp4gemm.nn.calibration.sampling import own_batches
from fp4gemm.nn.float_layers import counterpart, put_in_place, weights_of
from fp4gemm.nn.old_pickles import _refuse_save_pretrained  # noqa: F401
from fp4gemm.nn.selection import Selection, select
from fp4gemm.ops.checks import check_options

Device = torch.device | str | int
Measures = tuple[int, int, float, float]
_LEFT, _ROUNDED = "left {} alone: {}", "rounded {} to nearest: {}"


@dataclass(frozen=True)
class ConvertedLayer:
    """`error` is the relative L2 distance from the layer's weights to their MXFP4 values."""

    name: str
    bytes_before: int
    bytes_after: int
    error: float


@dataclass
class ConversionReport:
    """What became of every weight matrix of a model."""

    converted: list[ConvertedLayer] = field(default_factory=list)
    # Each layer that was left alone, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    # Each layer or expert that calibration had to round to nearest, with the reason.
    uncalibrated: dict[str, str] = field(default_factory=dict)
    # Embeddings, convolutions and the like, which are never converted, with their kind.
    other_weights: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(ConversionReport()) | state)

    def __str__(self) -> str:
        before = sum(layer.bytes_before for layer in self.converted) / 1e6
        after = sum(layer.bytes_after for layer in self.converted) / 1e6
        lines = [f"converted {len(self.converted)} layers from {before:,.1f} MB to {after:,.1f} MB"]
        lines += _reason_lines(_LEFT, self.skipped) + _reason_lines(_ROUNDED, self.uncalibrated)
        if kinds := Counter(self.other_weights.values()):
            lines.append("not linear layers: " + ", ".join(f"{n} x {kind}" for kind, n in kinds.items()))
        return "\n".join(lines)


def convert(
    model: nn.Module,
    *,
    precision: str = "a16w4",
    rounding: Rounding = DEFAULT_ROUNDING,
    rotation: int | None = None,
    calibration: SelfCalibration | Iterable[Any] | None = None,
    smooth: bool | None = None,
    exclude: str | Iterable[str] = (),
    include_head: bool = False,
    batch_invariant: bool = False,
    device: Device | None = None,
    work_device: Device | None = None,
    progress: Callable[[ConvertedLayer, int], object] | None = None,
) -> nn.Module:
    """Replaces every `nn.Linear` and transformers expert module with its MXFP4 counterpart, in place.

    Returns the model, or the new module if the model is itself one layer. Its `conversion_report` says
    what was done. Layers that are left alone without being excluded are also named in a warning.

    Args:
        model: any module.
        precision: "a16w4" quantises the weights. As it runs, "a8w4" also rounds activations to MXFP8, and
            "a4w4" to MXFP4.
        rounding: how the weights, and in "a4w4" the activations, are rounded.
        rotation: 32 rotates each block before it is rounded. It pays together with calibration.
        calibration: batches of [B, T] token ids, dicts of the model's inputs, or float inputs. With them,
            GPTQ rounds the weights so as to keep each layer's outputs, one block of the model at a time.
            `SelfCalibration()` has a language model write its own.
        smooth: even out layers' inputs before calibrating. The model then takes no adapter. By default,
            with `SelfCalibration` in rotated "a4w4".
        exclude: shell-style patterns of modules to leave alone, with all that they contain. A pattern
            matches a whole name or its last dotted parts. One that matches nothing is an error.
        include_head: convert the output layer too, which costs the most accuracy.
        batch_invariant: as in `fp4gemm.linear`, for each converted layer.
        device: where each layer is quantised and the model ends up, so that a model which fits a GPU only
            in MXFP4 can be converted there. By default every layer stays where it is.
        work_device: where to quantise, if not on `device`. It need hold only one block.
        progress: called after each layer, with that layer and the number of layers to convert. Without it,
            calibration shows a bar.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be a torch.nn.Module")
    check_options(precision, rounding, None)
    check_rotation(rotation)
    selection = select(model, exclude, include_head=include_head)
    names_of = {names[0]: names for names in selection.layers}
    if "" in names_of and device is None:
        device = weights_of(model)[0].device
    smooth = should_smooth(smooth, model, precision, rotation, calibration)
    if isinstance(calibration, SelfCalibration):
        calibration = own_batches(model, calibration)
    batches = None if calibration is None else read_batches(calibration, model, list(names_of))
    report, work_device = begin_report(selection), device if work_device is None else work_device
    if batches is None:
        results = _round_to_nearest(model, list(names_of), rounding, rotation, device, work_device)
    else:
        results = calibrate(
            model,
            list(names_of),
            batches,
            rounding,
            rotation,
            device,
            work_device,
            report.uncalibrated,
            smooth,
        )

    # Such as diffusers', which would fill the layers whose keys it misses with random numbers.
    has_foreign_loader = hasattr(model, "save_pretrained") and not hasattr(model, "base_model_prefix")
    with ExitStack() as stack:
        if progress is None and batches is not None:
            progress = _progress_bar(stack)
        for name, packed in stack.enter_context(closing(results)):
            layer = model.get_submodule(name)
            report.converted.append(summarise(name, map(measure, weights_of(layer), packed)))
            layer = counterpart(layer, packed, precision, rounding)
            layer.stops_float_loaders, layer.batch_invariant = has_foreign_loader, batch_invariant
            model = put_in_place(model, names_of[name], layer)
            if progress is not None:
                progress(report.converted[-1], len(names_of))
    _warn(_ROUNDED, report.uncalibrated)
    model.conversion_report = report  # type: ignore[assignment]
    return model if device is None else model.to(device)


def begin_report(selection: Selection) -> ConversionReport:
    """A report with no layer converted yet. It warns of the layers that will not be."""
    _warn(_LEFT, selection.refused)
    return ConversionReport([], selection.excluded | selection.refused, {}, selection.other_weights)


def measure(weight: Tensor, packed: MXFP4Tensor) -> Measures:
    """Bytes before and after, and the squared lengths of the error and of the weight."""
    if weight.is_meta:
        return weight.nbytes, packed.nbytes, torch.nan, torch.nan
    squares = weight.new_zeros(2, dtype=torch.float64)
    for matrix, values in enumerate(weight if weight.dim() == 3 else [weight]):
        for rows in row_chunks(len(values), values.shape[1], 1 << 20 if weight.is_cpu else 1 << 26):
            exact = rotate_blocks(values[rows].float(), packed.rotation)
            missed = decode_blocks(*packed.read_rows(matrix, rows), torch.float32).sub_(exact)
            squares += torch.stack([missed.norm(), exact.norm()]).double().square()
    lost, total = squares.tolist()
    return weight.nbytes, packed.nbytes, lost, total


def summarise(name: str, weights: Iterable[Measures]) -> ConvertedLayer:
    before, after, lost, total = map(sum, zip(*weights, strict=True))
    return ConvertedLayer(name, before, after, (lost / total) ** 0.5 if total else 0.0)


def _round_to_nearest(
    model: nn.Module,
    names: list[str],
    rounding: Rounding,
    rotation: int | None,
    device: Device | None,
    work_device: Device | None,
) -> Generator[tuple[str, list[MXFP4Tensor]], None, None]:
    for name in names:
        home = weights_of(model.get_submodule(name))[0].device if device is None else device
        weights = weights_of(model.get_submodule(name).to(work_device))
        packed = [quantize(weight, rounding=rounding, rotation=rotation) for weight in weights]
        del weights
        yield name, packed
        model.get_submodule(name).to(home)


def _progress_bar(stack: ExitStack) -> Callable[[ConvertedLayer, int], None]:
    from rich.console import Console
    from rich.progress import Progress

    bar = stack.enter_context(Progress(console=Console(stderr=True), redirect_stdout=False))
    task = bar.add_task("calibrating", total=None)
    return lambda layer, total: bar.update(task, advance=1, total=total)


def _warn(sentence: str, reasons: dict[str, str]) -> None:
    if reasons:
        warnings.warn("\n".join(["fp4gemm.nn.convert:", *_reason_lines(sentence, reasons)]), stacklevel=5)


def _reason_lines(sentence: str, reasons: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name or "the model")
    return [
        sentence.format(f"{first} and {len(others)} more" if others else first, reason)
        for reason, (first, *others) in names.items()
    ]
