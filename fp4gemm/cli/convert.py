"""`fp4gemm convert`: a Hugging Face model in, an MXFP4 checkpoint out."""

import itertools
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fp4gemm.cli.common import Precision


class Format(StrEnum):
    compressed_tensors = "compressed-tensors"
    quark = "quark"
    gpt_oss = "gpt-oss"


def convert(
    model: Annotated[str, typer.Argument(help="A model's folder, or its name on the Hugging Face hub.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    precision: Annotated[Precision, typer.Option(help="a4w4 rounds activations too.")] = Precision.a16w4,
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
    """Quantise a model to MXFP4 and save it, with its tokenizer."""
    out = out.expanduser()
    _check_destination(Path(model).expanduser(), out, overwrite)
    _check_device(device)
    try:
        import transformers
    except ModuleNotFoundError:
        raise ImportError("convert needs the models extra: pip install 'fp4gemm[models]'") from None

    import fp4gemm.nn
    from fp4gemm.nn.checkpoints.folders import locate
    from fp4gemm.nn.checkpoints.loading import load_unquantized

    source = locate(model, revision, weights=False)
    has_tokenizer = any(source.glob("tokenizer*"))
    tokenizer = (
        transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False) if has_tokenizer else None
    )
    loaded = load_unquantized(model, revision)
    before, counter = _megabytes(loaded), itertools.count(1)
    patterns = [*(exclude or ()), *([] if include_head else _head_names(loaded))]
    if format == Format.gpt_oss:
        if loaded.config.model_type != "gpt_oss" or precision != Precision.a16w4 or include_head:
            raise ValueError("the gpt-oss format holds only a GPT-OSS model's experts, in a16w4")
        patterns.append("self_attn")

    def show_layer(layer: fp4gemm.nn.ConvertedLayer, total: int) -> None:
        sizes = f"{layer.bytes_before / 1e6:9.2f} MB -> {layer.bytes_after / 1e6:8.2f} MB"
        typer.echo(
            f"[{next(counter):{len(str(total))}}/{total}] {sizes}  error {layer.error:6.2%}  {layer.name}"
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp4gemm.nn.convert")  # the report says the same
        fp4gemm.nn.convert(
            loaded, precision=precision.value, exclude=patterns, device=device, progress=show_layer
        )
    typer.echo(loaded.conversion_report)
    if not loaded.conversion_report.converted:
        raise ValueError(f"no layer of {model} was converted, so nothing was written")
    fp4gemm.nn.save(loaded, out, format=format.value if format else None, tokenizer=tokenizer)
    after = _megabytes(loaded)
    typer.echo(
        f"wrote {out}: the whole model went from {before:,.1f} MB to {after:,.1f} MB ({after / before:.0%})"
    )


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


def _head_names(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [name for name, module in model.named_modules() if module is head]


def _megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
