"""Perplexity on a text in each precision, and the KL divergence from the float model.

python examples/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt
python examples/perplexity.py smollm2-mxfp4 book.txt --source HuggingFaceTB/SmolLM2-135M-Instruct

An MXFP4 checkpoint is run as it is. A float model is run in bf16, and then rounded to nearest.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fp4gemm
from fp4gemm.nn.calibration.wide_products import Float32OnCpu

PRECISIONS = ("a16w4", "a8w4", "a4w4")


@torch.no_grad()
def logits_of(model: Any, windows: torch.Tensor) -> list[torch.Tensor]:
    with Float32OnCpu():
        return [model(window[None], use_cache=False).logits[0, :-1] for window in windows]


def show(label: str, logits: list[torch.Tensor], windows: torch.Tensor, source: list[torch.Tensor]) -> None:
    losses = [F.cross_entropy(each.float(), ids[1:]) for each, ids in zip(logits, windows, strict=True)]
    line = f"{label:6} perplexity {torch.stack(losses).mean().exp():7.2f}"
    if source:
        pairs = ((each.float().log_softmax(-1) for each in pair) for pair in zip(logits, source, strict=True))
        gaps = [F.kl_div(*pair, reduction="batchmean", log_target=True) for pair in pairs]
        line += f"  KL {torch.stack(gaps).mean():.3f}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--source", help="the float model that a checkpoint was made from, for KL")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--windows", type=int, default=8, help="how many, spread evenly over the text")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    # Hard line breaks would be most of what the model is surprised by.
    text = " ".join(arguments.text.read_text(encoding="utf-8-sig").split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False))
    if arguments.windows < 1 or not 2 <= arguments.length <= len(tokens) // arguments.windows:
        parser.error(f"{len(tokens)} tokens do not make {arguments.windows} windows of {arguments.length}")
    parts = tokens.tensor_split(arguments.windows)
    windows = torch.stack([part[-arguments.length :] for part in parts]).to(device)

    quantised = hasattr(AutoConfig.from_pretrained(arguments.model), "quantization_config")
    source = []
    if name := arguments.source if quantised else arguments.model:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
        source = logits_of(model, windows)
        show("bf16", source, windows, [])
    model = (
        fp4gemm.nn.load(arguments.model, device=device)
        if quantised
        else fp4gemm.nn.convert(model, exclude="lm_head")
    )
    for precision in arguments.precisions:
        for layer in model.modules():
            if isinstance(layer, fp4gemm.nn.MXFP4Linear | fp4gemm.nn.MXFP4Experts):
                layer.precision = precision
        show(precision, logits_of(model, windows), windows, source)


if __name__ == "__main__":
    main()
