"""Draws held_out.csv: 60 layers of real models, none of which the rule was developed on.

    python -m scripts.gfx950_costs.draw

M is spread evenly over its logarithm, from 1 to 8,192, and dense and MoE layers each take the three
precisions in turn. Once the rule has been changed to suit these layers, draw others with another seed.
"""

import random
from collections.abc import Iterator
from pathlib import Path

from fp4gemm.format.rounding import BLOCK
from fp4gemm.precision import PRECISIONS
from scripts.gfx950_costs.fit import read_samples

HELD_OUT = Path(__file__).with_name("held_out.csv")
_SEED, _RANKS, _MOST_TOKENS = 1, (1, 2, 4, 8), 8192
_DENSE_LAYERS = 48
# Hidden size, intermediate size, heads, KV heads, and a head's width.
_DENSE_MODELS = {
    "Qwen2.5-72B": (8192, 29568, 64, 8, 128),
    "Qwen2.5-32B": (5120, 27648, 40, 8, 128),
    "Qwen3-14B": (5120, 17408, 40, 8, 128),
    "Qwen3-8B": (4096, 12288, 32, 8, 128),
    "Qwen3-4B": (2560, 9728, 32, 8, 128),
    "Qwen3-1.7B": (2048, 6144, 16, 8, 128),
    "Llama 2 7B": (4096, 11008, 32, 32, 128),
    "Llama 2 13B": (5120, 13824, 40, 40, 128),
    "Code Llama 34B": (8192, 22016, 64, 8, 128),
    "Gemma 2 9B": (3584, 14336, 16, 8, 256),
    "Gemma 2 27B": (4608, 36864, 32, 16, 128),
    "Gemma 3 12B": (3840, 15360, 16, 8, 256),
    "Codestral 22B": (6144, 16384, 48, 8, 128),
    "Mistral Large 2": (12288, 28672, 96, 8, 128),
    "Yi-34B": (7168, 20480, 56, 8, 128),
}
# Hidden size, an expert's intermediate size, experts, and top-k.
_MOE_MODELS = {
    "Mixtral 8x22B": (6144, 16384, 8, 2),
    "DBRX": (6144, 10752, 16, 4),
    "Phi-3.5-MoE": (4096, 6400, 16, 2),
    "Qwen1.5-MoE": (2048, 1408, 60, 4),
    "Qwen2-57B": (3584, 2560, 64, 8),
    "Qwen3-Next-80B": (2048, 512, 512, 10),
    "Qwen3-Coder-480B": (6144, 2560, 160, 8),
    "DeepSeek-V2": (5120, 1536, 160, 6),
    "Llama 4 Maverick": (5120, 8192, 128, 1),
    "Hunyuan-A13B": (4096, 3072, 64, 8),
    "ERNIE-4.5-21B": (2560, 1536, 64, 6),
    "Granite 3.0 3B": (1536, 512, 40, 8),
}
Layer = tuple[int, int, int | str, int | str, str]  # n, k, experts, top_k, model


def dense_layers() -> Iterator[Layer]:
    for name, (hidden, inter, heads, shared, width) in _DENSE_MODELS.items():
        for ranks in _RANKS:
            qkv, output = ((heads + 2 * shared) * width // ranks, hidden), (hidden, heads * width // ranks)
            for n, k in qkv, output, (2 * inter // ranks, hidden), (hidden, inter // ranks):
                if k % BLOCK == 0:
                    yield n, k, "", "", f"{name} TP{ranks}"


def moe_layers(draw: random.Random) -> Iterator[Layer]:
    """One for each model. Where it can, a rank has at least 256 of I, and under 1.6 GB."""
    for name, (hidden, inter, experts, top_k) in _MOE_MODELS.items():
        cuts = [ranks for ranks in _RANKS if 256 <= inter // ranks <= 1e9 // (hidden * experts)]
        ranks = draw.choice(cuts or _RANKS[-1:])
        yield inter // ranks, hidden, experts, top_k, f"{name} TP{ranks}"


def with_calls(layers: list[Layer], draw: random.Random) -> Iterator[str]:
    draw.shuffle(layers)
    for place, (n, k, experts, top_k, model) in enumerate(layers):
        m = round(_MOST_TOKENS ** (place / (len(layers) - 1)))
        yield f"{m},{n},{k},{experts},{top_k},{list(PRECISIONS)[place % 3]},{model}"


if __name__ == "__main__":
    draw, fitted = random.Random(_SEED), {(each.problem.n, each.problem.k) for each in read_samples()}
    distinct = list({layer[:2]: layer for layer in dense_layers()}.values())
    draw.shuffle(distinct)
    dense = [layer for layer in distinct if layer[:2] not in fitted][:_DENSE_LAYERS]
    rows = [*with_calls(dense, draw), *with_calls(list(moe_layers(draw)), draw)]
    HELD_OUT.write_text("\n".join(["m,n,k,experts,top_k,precision,model", *rows, ""]))
