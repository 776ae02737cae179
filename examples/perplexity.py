"""A model's perplexity on a text in bf16, a16w4 and a4w4.

python examples/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp4gemm


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(window, labels=window).loss for window in windows.split(1)]
    return torch.stack(losses).mean().exp().item()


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

    for precision in ("bf16", "a16w4", "a4w4"):
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
        if precision != "bf16":
            fp4gemm.nn.convert(model, precision=precision, exclude=["lm_head"])
        print(f"{precision:6}{perplexity(model, windows):8.2f}", flush=True)


if __name__ == "__main__":
    main()
