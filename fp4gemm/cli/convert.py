"""`fp4gemm convert`: a Hugging Face model in, an MXFP4 checkpoint out."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from fp4gemm.cli.common import Precision
from fp4gemm.format.rounding import BLOCK

if TYPE_CHECKING:
    from fp4gemm.integrations.transformers.converting.plan import Plan


class Format(StrEnum):
    compressed_tensors = "compressed-tensors"
    quark = "quark"
    gpt_oss = "gpt-oss"


def convert(
    model: Annotated[str, typer.Argument(help="A model's folder, or its name on the Hugging Face hub.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    precision: Annotated[
        Precision, typer.Option(help="a8w4 and a4w4 round activations too.")
    ] = Precision.a16w4,
    self_calibrate: Annotated[
        bool, typer.Option("--self-calibrate", help="Round with GPTQ, on text that the model writes.")
    ] = False,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="TEXT_FILE", help="Round with GPTQ, on this UTF-8 text.")
    ] = None,
    calibration_tokens: Annotated[int, typer.Option(min=1, help="How much text to use.")] = 32768,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For --self-calibrate's sampling.")] = 0,
    rotation: Annotated[
        int | None, typer.Option(help="32 rotates each block, and 0 none. Default: 32 when calibrating.")
    ] = None,
    smooth: Annotated[
        bool | None,
        typer.Option(help="Even out layers' inputs, and take no LoRA. Default: in self-calibrated a4w4."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(help="Leave modules alone, such as 'layers.0' or '*_attn'. Repeatable."),
    ] = None,
    include_head: Annotated[
        bool, typer.Option("--include-head", help="Convert the output layer too.")
    ] = False,
    format: Annotated[Format | None, typer.Option(help="Default: quark, or GPT-OSS's own.")] = None,
    device: Annotated[str, typer.Option(help="Where to quantise, such as cuda.")] = "cpu",
    revision: Annotated[str | None, typer.Option(help="The hub's branch, tag or commit.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint in OUT.")] = False,
) -> None:
    """Quantise a bf16, FP8 or NVFP4 model to MXFP4, a block at a time, and show what that costs in quality.

    After a stop, the same command carries on.
    """
    if self_calibrate and calibrate is not None:
        raise ValueError("--self-calibrate and --calibrate each give the text; pass one")
    calibrating = self_calibrate or calibrate is not None
    if smooth and not calibrating:
        raise ValueError("--smooth needs each layer's inputs; add --self-calibrate or --calibrate")
    _check_device(device)
    rotation = _checked_rotation(rotation, calibrating, format)
    try:
        import transformers  # noqa: F401
    except ModuleNotFoundError:
        raise ImportError("convert needs the models extra: pip install 'fp4gemm[models]'") from None
    from fp4gemm.integrations.transformers.converting.pipeline import carry_out
    from fp4gemm.integrations.transformers.converting.plan import Options, Plan
    from fp4gemm.nn.calibration.options import smoothing_pays

    options = Options(
        precision=precision.value,
        rotation=rotation,
        calibrate=None if calibrate is None else calibrate.expanduser(),
        self_calibrate=self_calibrate,
        calibration_tokens=calibration_tokens,
        seed=seed,
        smooth=smoothing_pays(precision.value, rotation, self_calibrate) if smooth is None else smooth,
        exclude=tuple(exclude or ()),
        include_head=include_head,
        format=format.value if format else None,
        device=device,
        revision=revision,
        overwrite=overwrite,
    )
    plan = Plan(model, out.expanduser(), options)
    try:
        carry_out(plan, _say)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"{device} has no room for a block and its inputs; try --device cpu, or fewer tokens"
        ) from error
    if not calibrating and (better := _better_command(plan)):
        _say(f"these weights were rounded to nearest. Calibration does better:\n  {better}")


def _say(text: str) -> None:
    """Names come from the source's files, and may hold anything."""
    typer.echo("".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text))


def _better_command(plan: "Plan") -> str | None:
    options = plan.options
    if plan.why_no_sampling is None:
        how = ["--self-calibrate"]
    elif plan.tokenizer is not None and plan.model.main_input_name == "input_ids":
        how = ["--calibrate", "TEXT_FILE"]
    else:
        return None
    flags = [f"--exclude={each}" for each in options.exclude] + ["--include-head"] * options.include_head
    for name, usual in (("precision", "a16w4"), ("format", None), ("device", "cpu"), ("revision", None)):
        if (value := getattr(options, name)) != usual:
            flags += [f"--{name}", value]
    paths = [f"./{each}" if each.startswith("-") else each for each in (plan.name, str(plan.out))]
    return shlex.join(["fp4gemm", "convert", *paths, *how, *flags, "--overwrite"])


def _checked_rotation(rotation: int | None, calibrating: bool, format: Format | None) -> int | None:
    can_hold = format != Format.gpt_oss
    if rotation is None:
        return BLOCK if calibrating and can_hold else None
    if rotation not in (0, BLOCK):
        raise ValueError(f"--rotation is {rotation}; it must be {BLOCK}, to rotate each block, or 0")
    if rotation and not can_hold:
        raise ValueError(f"the {format} format cannot hold a rotation; use quark")
    return rotation or None


def _check_device(device: str) -> None:
    allowed = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    allowed += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in allowed:
        raise ValueError(f"--device is {device!r}; this machine has {', '.join(allowed)}")
