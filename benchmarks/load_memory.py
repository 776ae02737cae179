"""Peak memory while `from_pretrained` quantises a random Llama of 1.2 billion parameters. For Linux.

python benchmarks/load_memory.py FOLDER

The first run writes the bf16 model there. The load is measured in a new process, on the GPU if there is one.
"""

import multiprocessing
import re
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from fp4gemm.nn import Fp4GemmConfig

CONFIG = LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=18,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=32000,
)


def write(folder: Path) -> None:
    AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)


def process_memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    before = process_memory("VmRSS")
    model = LlamaForCausalLM.from_pretrained(folder, quantization_config=Fp4GemmConfig(), device_map=device)
    # The layers that stay in bf16 are mapped from their file, and count only once they are read.
    for parameter in model.parameters():
        parameter.max()
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else process_memory("VmHWM") - before
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    largest = max(layer.bytes_before for layer in model.conversion_report.converted)
    count = model.num_parameters()
    print(f"{count:,} parameters: {2 * count / 1e6:,.0f} MB in bf16, {size / 1e6:,.0f} MB in MXFP4")
    print(f"the largest layer that is converted is {largest / 1e6:,.0f} MB in bf16")
    print(f"peak on {device}: {peak / 1e6:,.0f} MB, {peak / (size + largest):.2f} times those two")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for step in [measure] if (folder / "config.json").exists() else [write, measure]:
        process = multiprocessing.get_context("spawn").Process(target=step, args=(folder,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
