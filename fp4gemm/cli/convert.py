"""`fp4gemm convert`: a Hugging Face model in, an MXFP4 checkpoint out."""

import itertools
import tempfile
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fp4gemm.cli.common import Precision
from fp4gemm.format.rounding import BLOCK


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
    calibrate: Annotated[
        Path | None, typer.Option(metavar="TEXT_FILE", help="Round with GPTQ, on this UTF-8 text.")
    ] = None,
    calibration_tokens: Annotated[int, typer.Option(min=1, help="How much of the text to use.")] = 32768,
    rotation: Annotated[
        int | None, typer.Option(help="32 rotates each block, and 0 none. Default: 32 with --calibrate.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(help="Leave modules alone, such as 'layers.0' or '*_attn'. Repeatable."),
    ] = None,
    include_head: Annotated[
        bool, typer.Option("--include-head", help="Convert the output layer too.")
    ] = False,
    format: Annotated[
        Format | None, typer.Option(help="Default: compressed-tensors; for GPT-OSS, gpt-oss or quark.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where to quantise, such as cuda.")] = "cpu",
    revision: Annotated[str | None, typer.Option(help="The hub's branch, tag or commit.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint in OUT.")] = False,
) -> None:
    """Quantise a model to MXFP4 and save it, with the files that lie beside its weights."""
    out = out.expanduser()
    _check_destination(Path(model).expanduser(), out, overwrite)
    _check_device(device)
    rotation = _checked_rotation(rotation, calibrate is not None, format)
    try:
        import transformers  # noqa: F401
    except ModuleNotFoundError:
        raise ImportError("convert needs the models extra: pip install 'fp4gemm[models]'") from None

    import fp4gemm.nn
    from fp4gemm.integrations.transformers.checking import check_saved
    from fp4gemm.integrations.transformers.checkpoints.folders import copy_small_files, locate, replacing
    from fp4gemm.integrations.transformers.checkpoints.saving import write_checkpoint
    from fp4gemm.integrations.transformers.loading import load_unquantized
    from fp4gemm.nn.calibration.text import WINDOW, read_text, windows_of
    from fp4gemm.nn.selection import head_names

    text = None if calibrate is None else read_text(calibrate.expanduser())
    source = locate(model, revision, weights=False)
    tokenizer: Any = None if text is None else _tokenizer_of(source)
    loaded, unused = load_unquantized(model, revision)
    before, counter = _megabytes(loaded), itertools.count(1)
    patterns = [*(exclude or ()), *([] if include_head else head_names(loaded))]
    if format == Format.gpt_oss:
        if loaded.config.model_type != "gpt_oss" or precision != Precision.a16w4 or include_head:
            raise ValueError("the gpt-oss format holds only a GPT-OSS model's experts, in a16w4")
        patterns.append("self_attn")
    batches = None
    if text is not None:
        longest = getattr(loaded.config.get_text_config(), "max_position_embeddings", None) or WINDOW
        batches = windows_of(text, tokenizer, calibration_tokens, min(longest, tokenizer.model_max_length))
        typer.echo(f"calibrating on {sum(each.numel() for each in batches):,} tokens of {calibrate}")

    def show_layer(layer: fp4gemm.nn.ConvertedLayer, total: int) -> None:
        sizes = f"{layer.bytes_before / 1e6:9.2f} MB -> {layer.bytes_after / 1e6:8.2f} MB"
        typer.echo(
            f"[{next(counter):{len(str(total))}}/{total}] {sizes}  error {layer.error:6.2%}  {layer.name}"
        )

    # Opened first, so that a folder that cannot be written is found before the long work.
    with replacing(out) as staging, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp4gemm.nn.convert")  # the report says the same
        copy_small_files(source, staging)
        fp4gemm.nn.convert(
            loaded,
            precision=precision.value,
            rotation=rotation,
            calibration=batches,
            exclude=patterns,
            work_device=device,
            progress=show_layer,
        )
        typer.echo(loaded.conversion_report)
        if not loaded.conversion_report.converted:
            raise ValueError(f"no layer of {model} was converted, so nothing was written")
        write_checkpoint(loaded, staging, format.value if format else None, extra=unused)
        if unused:
            typer.echo(
                f"kept {len(unused)} tensors that the model's class does not use, such as {min(unused)}"
            )
        typer.echo(check_saved(staging, loaded, lambda: load_unquantized(model, revision)[0]))
    after = _megabytes(loaded)
    typer.echo(
        f"wrote {out}: the whole model went from {before:,.1f} MB to {after:,.1f} MB ({after / before:.0%})"
    )


def _checked_rotation(rotation: int | None, calibrating: bool, format: Format | None) -> int | None:
    can_hold = format != Format.gpt_oss
    if rotation is None:
        return BLOCK if calibrating and can_hold else None
    if rotation not in (0, BLOCK):
        raise ValueError(f"--rotation is {rotation}; it must be {BLOCK}, to rotate each block, or 0")
    if rotation and not can_hold:
        raise ValueError(f"the {format} format cannot hold a rotation; use quark")
    return rotation or None


def _tokenizer_of(source: Path) -> Any:
    from transformers import AutoTokenizer

    from fp4gemm.integrations.transformers.checkpoints.configs import read_config
    from fp4gemm.integrations.transformers.checkpoints.folders import copy_small_files

    if not any(source.glob("tokenizer*")):
        raise ValueError(f"--calibrate needs a tokenizer, and {source} has none")
    with tempfile.TemporaryDirectory() as clean:
        copy_small_files(source, Path(clean))
        return AutoTokenizer.from_pretrained(clean, config=read_config(source)[0], trust_remote_code=False)


def _check_destination(source: Path, out: Path, overwrite: bool) -> None:
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file; OUT must be a folder")
    if out.exists() and source.exists() and out.samefile(source):
        raise ValueError(f"{out} is the model's own folder; quantising cannot be undone, so name another")
    if not overwrite and ((out / "config.json").exists() or any(out.glob("model*.safetensors"))):
        raise ValueError(f"{out} already holds a model; pass --overwrite to replace it")


def _check_device(device: str) -> None:
    allowed = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    allowed += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in allowed:
        raise ValueError(f"--device is {device!r}; this machine has {', '.join(allowed)}")


def _megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
