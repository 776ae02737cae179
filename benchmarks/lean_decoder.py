"""A random decoder with a serving engine's decode step, for `decode_speed.py`.

The q, k and v projections are one layer, and so are gate and up. The KV cache is a full ring: each step
overwrites its oldest entry and attends to all of them, so the work is that of a fixed context length.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp4gemm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0
    window: int | None = None  # the context of every other layer
    bias: bool = False


def add_and_norm(residual: Tensor, update: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + update
    return residual, F.rms_norm(residual, gain.shape, gain, 1e-5)


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of [batch, heads, head_dim]. For the value heads cos is 1 and sin is 0."""
    return torch.addcmul(qkv * cos, qkv.unflatten(-1, (2, -1)).flip(-2).flatten(-2), sin)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


@dataclass(frozen=True)
class Glue:
    """The element-wise work between the linear layers. Compiled, each function is one kernel."""

    add_and_norm: Callable[..., tuple[Tensor, Tensor]] = add_and_norm
    rotate: Callable[..., Tensor] = rotate
    swiglu: Callable[..., Tensor] = swiglu


@functools.cache
def compiled_glue() -> Glue:
    # Compile workers would take longer to start than these kernels take to build.
    options: dict[str, Any] = {"compile_threads": 1}
    fuse = functools.partial(torch.compile, fullgraph=True, dynamic=False, options=options)
    return Glue(fuse(add_and_norm), fuse(rotate), fuse(swiglu))


def random(*shape: int, std: float = 0.02) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=std)


def random_linear(k: int, n: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(k, n, bias, device="meta")
    layer.weight = nn.Parameter(random(n, k))
    if bias:
        layer.bias = nn.Parameter(random(n))
    return layer


class Dense(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up = random_linear(shape.hidden, 2 * shape.intermediate)
        self.down = random_linear(shape.intermediate, shape.hidden)

    def forward(self, x: Tensor, glue: Glue) -> Tensor:
        return self.down(glue.swiglu(self.gate_up(x)))


class Sparse(nn.Module):
    """GPT-OSS's MoE, whose experts are MXFP4 from the start."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        experts, hidden, inter = shape.experts, shape.hidden, shape.intermediate
        self.top_k, self.router = shape.top_k, random_linear(hidden, experts, bias=True)
        self.experts = fp4gemm.nn.MXFP4Experts(
            fp4gemm.quantize(random(experts, 2 * inter, hidden)),
            fp4gemm.quantize(random(experts, hidden, inter)),
            gate_up_bias=random(experts, 2 * inter),
            down_bias=random(experts, hidden),
            activation=fp4gemm.SwiGLU(alpha=1.702, limit=7, up_offset=1),
        )

    def forward(self, x: Tensor, glue: Glue) -> Tensor:
        scores, ids = self.router(x).topk(self.top_k, sorted=False)
        return self.experts(x, ids, scores.softmax(-1))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.gains = [torch.ones(shape.hidden, dtype=torch.bfloat16, device=DEVICE) for _ in range(2)]
        self.qkv = random_linear(
            shape.hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, shape.bias
        )
        self.out = random_linear(shape.heads * shape.head_dim, shape.hidden, shape.bias)
        self.mlp = Sparse(shape) if shape.experts else Dense(shape)

    def forward(
        self, residual: Tensor, update: Tensor, cache: Tensor, slot: Tensor, turn: list[Tensor], glue: Glue
    ) -> tuple[Tensor, Tensor]:
        batch, heads, kv_heads = len(residual), self.shape.heads, self.shape.kv_heads
        residual, x = glue.add_and_norm(residual, update, self.gains[0])
        qkv = glue.rotate(self.qkv(x).view(batch, heads + 2 * kv_heads, -1), *turn)
        cache.index_copy_(2, slot, qkv[:, heads:, None])
        # The query heads that share a KV head are the rows of one attention problem.
        queries = qkv[:, :heads].unflatten(1, (kv_heads, -1))
        attended = F.scaled_dot_product_attention(queries, cache[:, :kv_heads], cache[:, kv_heads:])
        residual, x = glue.add_and_norm(residual, self.out(attended.reshape(batch, -1)), self.gains[1])
        return residual, self.mlp(x, glue)


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embeddings = random(shape.vocabulary, shape.hidden, std=1.0)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.gain = torch.ones(shape.hidden, dtype=torch.bfloat16, device=DEVICE)
        self.lm_head = random_linear(shape.hidden, shape.vocabulary)

    def start(self, batch: int, context: int, glue: Glue) -> Callable[[], Tensor]:
        """A function that decodes one greedy token for each sequence, and returns the logits."""
        shape = self.shape
        lengths = [
            min(context, shape.window or context) if i % 2 == 0 else context for i in range(shape.layers)
        ]
        caches = [random(batch, 2 * shape.kv_heads, length, shape.head_dim, std=1.0) for length in lengths]
        tokens, position = (
            torch.randint(shape.vocabulary, (batch,)).to(DEVICE),
            torch.tensor([context]).to(DEVICE),
        )
        no_update = torch.zeros(batch, shape.hidden, dtype=torch.bfloat16, device=DEVICE)
        frequencies = 500000.0 ** (-torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        rotated = torch.arange(shape.heads + 2 * shape.kv_heads) < shape.heads + shape.kv_heads
        speeds = (rotated[:, None] * torch.cat([-frequencies, frequencies])).to(DEVICE)

        def step() -> Tensor:
            angles = position * speeds
            turn = [angles.cos().bfloat16(), angles.sin().bfloat16()]
            slots = {length: position % length for length in set(lengths)}
            residual, update = F.embedding(tokens, self.embeddings), no_update
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                for block, cache, length in zip(self.blocks, caches, lengths, strict=True):
                    residual, update = block(residual, update, cache, slots[length], turn, glue)
            logits = self.lm_head(glue.add_and_norm(residual, update, self.gain)[1])
            torch.argmax(logits, -1, out=tokens)
            position.add_(1)
            return logits

        return step
