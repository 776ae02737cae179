"""Seconds and peak GPU memory to calibrate blocks of Llama 3 8B's shape, with random weights and tokens.

python benchmarks/calibration_cost.py --blocks 1 3

The model stays in the CPU's memory, and each block visits the GPU in turn.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fp4gemm

LAYERS_IN_A_BLOCK, WINDOW = 7, 2000


def measure(blocks: int, tokens: int, shrink: int, device: str) -> None:
    config = LlamaConfig(
        hidden_size=4096 // shrink,
        intermediate_size=14336 // shrink,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=blocks,
        vocab_size=8192,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.cpu()
    batches = torch.randint(config.vocab_size, (tokens // WINDOW, WINDOW)).split(1)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    # A layer is reported once its error has been read back, so the GPU has finished with it.
    times = [time.perf_counter()]
    fp4gemm.nn.convert(
        model,
        rotation=32,
        calibration=batches,
        exclude="lm_head",
        work_device=device,
        progress=lambda layer, total: times.append(time.perf_counter()),
    )
    seconds = torch.tensor(times[::LAYERS_IN_A_BLOCK], dtype=torch.float64).diff().tolist()
    peak = f"; peak GPU memory {torch.cuda.max_memory_allocated() / 1e9:.2f} GB" if device == "cuda" else ""
    errors = [layer.error for layer in model.conversion_report.converted]
    print(
        f"{blocks} blocks: {', '.join(f'{each:.1f}' for each in seconds)} s{peak}; "
        f"weight errors {min(errors):.1%} to {max(errors):.1%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 3], help="a model of each depth")
    parser.add_argument("--tokens", type=int, default=64000, help=f"in windows of {WINDOW}")
    parser.add_argument("--shrink", type=int, default=1, help="divide the widths by this, to try it on a CPU")
    arguments = parser.parse_args()
    for blocks in arguments.blocks:
        measure(blocks, arguments.tokens, arguments.shrink, "cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
