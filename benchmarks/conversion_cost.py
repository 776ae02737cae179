"""What `fp4gemm convert` needs for a random DeepSeek-V3 in block FP8. Nothing is downloaded.

python benchmarks/conversion_cost.py depth   # a narrow model, and one with ten times its layers
python benchmarks/conversion_cost.py r1      # one block of DeepSeek-R1's true shape. It writes 20 GB of files
"""

import argparse
import json
import multiprocessing
import re
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import DeepseekV3Config, PreTrainedTokenizerFast

from fp4gemm.integrations.transformers.converting.blockwise import empty_model
from fp4gemm.integrations.transformers.converting.pipeline import carry_out
from fp4gemm.integrations.transformers.converting.plan import Options, Plan
from fp4gemm.nn.calibration.observers import Observer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, TENSORS_IN_A_FILE = 1024, 64
# The config class's defaults are DeepSeek-R1's sizes. Its 3 dense blocks are left out, and are far smaller.
R1_EXPERTS, R1_MOE_BLOCKS, R1_VOCABULARY = 256, 58, 129280
NARROW = {"hidden_size": 512, "moe_intermediate_size": 256, "q_lora_rank": 256, "kv_lora_rank": 128}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}


def stored_shapes(config: Any) -> Iterator[tuple[str, torch.Size]]:
    for key, tensor in empty_model(config, torch.bfloat16).state_dict().items():
        name, _, bank = key.rpartition(".")
        if tensor.dim() < 3:
            yield key, tensor.shape
            continue
        projections = ("gate_proj", "up_proj") if bank == "gate_up_proj" else (bank,)
        for expert in range(len(tensor)):
            for each in projections:
                yield f"{name}.{expert}.{each}.weight", tensor[0].chunk(len(projections))[0].shape


def random_tensors(key: str, shape: torch.Size) -> dict[str, torch.Tensor]:
    if len(shape) == 1:
        return {key: torch.ones(shape).bfloat16()}
    values, scale = torch.randn(shape, device=DEVICE), shape[1] ** -0.5
    if "_proj" not in key:
        return {key: (values * scale).bfloat16().cpu()}
    scales = torch.full([-(-size // 128) for size in shape], scale)
    return {key: values.to(torch.float8_e4m3fn).cpu(), f"{key}_scale_inv": scales}


def write_source(folder: Path, tokens: int, **sizes: int) -> int:
    """Returns the size of its weights' files."""
    fixed = {"vocab_size": VOCABULARY, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    config = DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16", **fixed, **sizes)
    shapes, file_of = list(stored_shapes(config)), {}
    torch.manual_seed(0)
    for start in range(0, len(shapes), TENSORS_IN_A_FILE):
        tensors, file = {}, f"model-{start:05}.safetensors"
        for key, shape in shapes[start : start + TENSORS_IN_A_FILE]:
            tensors |= random_tensors(key, shape)
        save_file(tensors, folder / file)
        file_of |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": scheme}))
    (folder / "text.txt").write_text(
        " ".join(f"w{each}" for each in torch.randint(VOCABULARY, (2 * tokens,)).tolist())
    )
    return sum(each.stat().st_size for each in folder.glob("*.safetensors"))


def convert(folder: Path, tokens: int, is_shown: bool = False) -> list[tuple[float, str]]:
    """Each line that the command prints, with when. With no tokens, it rounds to nearest."""
    calibration: Any = {"calibrate": folder / "text.txt", "calibration_tokens": tokens, "rotation": 32}
    options, lines = Options(device=DEVICE, **calibration if tokens else {}), []

    def note(line: str) -> None:
        lines.append((time.perf_counter(), line))
        if is_shown:
            print(f"  {lines[-1][0] - lines[0][0]:6.1f} s  {line}", flush=True)

    with tempfile.TemporaryDirectory() as out:
        carry_out(Plan(str(folder), Path(out), options), note)
    return lines


def cost_in_this_process(folder: Path, tokens: int) -> tuple[float, float]:
    """CPU seconds once Python has started, and peak resident MB, mapped files included."""
    began = time.process_time()
    convert(folder, tokens)
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return time.process_time() - began, int(peak) * 1024 / 1e6


def depth(layers: int, tokens: int) -> None:
    costs = {}
    for count in (layers, 10 * layers):
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"num_hidden_layers": count, "n_routed_experts": 16} | NARROW
            size = 2 * write_source(Path(folder), tokens, **sizes) / 1e6
            for way, used in (("to nearest", 0), ("calibrated", tokens)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(cost_in_this_process, Path(folder), used).result()
                first = costs.setdefault(way, (seconds, peak))
                print(
                    f"{count:3} layers, {size:4.0f} MB in bf16, {way}: {seconds:5.1f} CPU s "
                    f"(x{seconds / first[0]:.1f}), peak {peak:.0f} MB ({peak / first[1] - 1:+.1%})",
                    flush=True,
                )


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def r1(experts: int, tokens: int, narrow: bool) -> None:
    in_experts, round_experts = 0.0, Observer._round_experts

    def timed(*arguments: Any) -> Any:
        nonlocal in_experts
        began, result = now(), round_experts(*arguments)
        in_experts += now() - began
        return result

    def seconds_to(lines: list[tuple[float, str]], text: str) -> float:
        index = next(index for index, (_, line) in enumerate(lines) if text in line)
        return lines[index][0] - lines[index - 1][0]

    sizes = {"num_hidden_layers": 1, "n_routed_experts": experts} | (NARROW if narrow else {})
    config = DeepseekV3Config(**sizes)
    expert = 3 * config.hidden_size * config.moe_intermediate_size
    with tempfile.TemporaryDirectory() as folder, patch.object(Observer, "_round_experts", timed):
        values = write_source(Path(folder), tokens, **sizes)
        growth = 1 + (R1_EXPERTS - experts) * expert / values
        # The other experts in bf16 and in MXFP4, and the real embeddings and head.
        more = (R1_EXPERTS - experts) * expert * (2 + 17 / 32) + 4 * R1_VOCABULARY * config.hidden_size
        print(f"one block with {experts} of {R1_EXPERTS} experts, {values / 1e9:.2f} GB in FP8, on {DEVICE}")
        nearest = 0.0
        for way, used in (("to nearest", 0), (f"calibrated on {tokens:,} tokens", tokens)):
            if DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
            lines = convert(Path(folder), used, is_shown=True)
            block, comparing = seconds_to(lines, "model.layers.0"), seconds_to(lines, "copied")
            peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else torch.nan
            nearest = nearest or block
            # Reading, rounding to nearest and writing grow with the bytes, and GPTQ with the experts.
            whole = block + nearest * (growth - 1) + in_experts * (R1_EXPERTS / experts - 1)
            print(
                f"{way}: {block:.2f} s, {in_experts:.2f} in the experts' GPTQ; comparing {comparing:.2f} s"
                f"{'' if used else ', compiling included'}; peak GPU memory {peak / 1e9:.1f} GB, "
                f"host {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB\n"
                f"  extrapolated: {whole:.0f} s a block, {R1_MOE_BLOCKS * whole / 60:.0f} min for R1, "
                f"{(peak + more) / 1e9:.0f} GB of GPU memory",
                flush=True,
            )
        print(
            f"  extrapolated: {R1_MOE_BLOCKS * comparing * growth / 60:.0f} min to compare R1 with its source"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["depth", "r1"])
    parser.add_argument(
        "--tokens", type=int, help="to calibrate on; default 1,024 for depth and 32,768 for r1"
    )
    parser.add_argument("--layers", type=int, default=2, help="depth: of the smaller model")
    parser.add_argument("--experts", type=int, default=R1_EXPERTS, help="r1: fewer, for a quick look")
    parser.add_argument("--narrow", action="store_true", help="r1: small widths, to try it on a CPU")
    arguments = parser.parse_args()
    if arguments.what == "depth":
        depth(arguments.layers, arguments.tokens or 1024)
    else:
        r1(arguments.experts, arguments.tokens or 32768, arguments.narrow)


if __name__ == "__main__":
    main()
