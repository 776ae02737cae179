"""A model's perplexity on a text in each precision.

python examples/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt

An MXFP4 checkpoint is run as it is. A float model is run in bf16, and then rounded to nearest.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fp4gemm


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(batch, labels=batch, use_cache=False).loss * len(batch) for batch in windows.split(2)]
    return (sum(losses) / len(windows)).exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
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

    if hasattr(AutoConfig.from_pretrained(arguments.model), "quantization_config"):
        model = fp4gemm.nn.load(arguments.model, device=device)
    else:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
        print(f"bf16  {perplexity(model, windows):8.2f}", flush=True)
        fp4gemm.nn.convert(model, exclude=["lm_head"])
    for precision in ("a16w4", "a8w4", "a4w4"):
        for layer in model.modules():
            if isinstance(layer, fp4gemm.nn.MXFP4Linear | fp4gemm.nn.MXFP4Experts):
                layer.precision = precision
        print(f"{precision:6}{perplexity(model, windows):8.2f}", flush=True)


if __name__ == "__main__":
    main()
