"""The one module that imports aiter, and only when one of its routes is taken.

Each call here suits both aiter f3be04a1 (the leaderboards') and e4048607. Tensors arrive as uint8 and
get the dtypes by which aiter picks its kernels.
"""

import importlib.util
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from fp4gemm.format.layouts import Packed, ceil_div
from fp4gemm.format.tensor import MXFP4Tensor

# Why each copy of aiter, by its path, failed to import. Trying again could take minutes of compiling.
_aiter_import_failures: dict[str | None, str] = {}


def why_aiter_is_missing() -> str | None:
    """None if AMD's aiter imports, and otherwise the reason."""
    if sys.modules.get("aiter") is not None:
        return try_importing_aiter()
    spec = importlib.util.find_spec("aiter")
    if spec is None:
        return "aiter is not installed"
    if spec.origin not in _aiter_import_failures and (reason := try_importing_aiter()):
        _aiter_import_failures[spec.origin] = reason
    return _aiter_import_failures.get(spec.origin)


def try_importing_aiter() -> str | None:
    try:
        from aiter.ops.gemm_op_a4w4 import gemm_a4w4_asm  # noqa: F401
    except Exception as error:  # importing aiter runs rocminfo and a C++ compiler, which raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "aiter.ops":
            return "the installed aiter is not AMD's (PyPI's is unrelated); build ROCm/aiter from source"
        return f"aiter is installed but does not import: {type(error).__name__}: {error}"
    return None


def _as_fp4(data: torch.Tensor) -> torch.Tensor:
    return data.view(torch.float4_e2m1fn_x2)


def _as_e8m0(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(torch.float8_e8m0fnu)


def asm_kernel_name(tile: str) -> str:
    name = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile}"
    return f"_ZN5aiter{len(name)}{name}E"


def run_asm_gemm(x: Packed, w: MXFP4Tensor, out: torch.Tensor, kernel_name: str) -> None:
    """`out` needs no spare rows: every preshuffled kernel bounds its stores by the true M."""
    from aiter.ops.gemm_op_a4w4 import gemm_a4w4_asm

    operands = _as_fp4(x[0]), _as_fp4(w.data), _as_e8m0(x[1]), _as_e8m0(w.scales)
    # Never a split: its partial sums are added in bf16, which misses the leaderboard's tolerance.
    gemm_a4w4_asm(*operands, out, kernel_name, bpreshuffle=True, log2_k_split=0)


class AiterSorting(NamedTuple):
    """Slots grouped by expert, each group padded to a multiple of `block_m`."""

    slots: torch.Tensor  # slot << 24 | token
    weights: torch.Tensor
    block_experts: torch.Tensor
    counts: torch.Tensor  # rows in use, and tokens
    top_k: int
    block_m: int


def aiter_sort(
    ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, experts: int, block_m: int, sorting: str
) -> AiterSorting:
    """Sorts int32 ids, which must be valid and distinct within a token. It also zeroes `out`."""
    import aiter

    tokens, top_k = ids.shape
    rows = tokens * top_k + experts * block_m - top_k
    buffers = (
        ids.new_empty(rows),
        weights.new_empty(rows),
        ids.new_empty(ceil_div(rows, block_m)),
        ids.new_empty(2),
    )
    sort = aiter.moe_sorting_opus_fwd if sorting == "opus" else aiter.moe_sorting_fwd
    # The newer Opus sort leaves its workspace to the caller.
    workspace = {}
    if sorting == "opus" and hasattr(aiter, "moe_sorting_opus_get_workspace_size"):
        size = aiter.moe_sorting_opus_get_workspace_size(tokens, experts, top_k, 0)
        workspace["workspace"] = ids.new_empty(size, dtype=torch.uint8) if size else None
    sort(ids, weights, *buffers, out, experts, block_m, **workspace)
    return AiterSorting(*buffers, top_k, block_m)


def aiter_quantize_sorted(x: torch.Tensor, order: AiterSorting) -> Packed:
    """Codes in x's order and scales in sorted order, for x of shape [tokens, H] or [tokens, top_k, I]."""
    # By this path: the newer `aiter.fused_dynamic_mxfp4_quant_moe_sort` is a HIP kernel with other rounding.
    from aiter.ops.triton.quant.fused_mxfp4_quant import fused_dynamic_mxfp4_quant_moe_sort

    data, scales = fused_dynamic_mxfp4_quant_moe_sort(
        x.flatten(0, -2),
        sorted_ids=order.slots,
        num_valid_ids=order.counts,
        token_num=len(x),
        topk=x.shape[1:-1].numel(),
        block_size=order.block_m,
    )
    return data.view(*x.shape[:-1], -1), scales


def _as_shuffled_bank(data: torch.Tensor) -> torch.Tensor:
    """Without this attribute, which any view drops, CK silently runs its kernel for plain weights."""
    typed = _as_fp4(data)
    typed.is_shuffled = True  # type: ignore[attr-defined]
    return typed


def aiter_gate_up_stage(
    x: Packed, gate_up: MXFP4Tensor, down: MXFP4Tensor, order: AiterSorting, out: torch.Tensor, tile: str
) -> None:
    """Writes `silu(gate) * up` to `out`, which is [tokens, top_k, I]."""
    import aiter

    aiter.ck_moe_stage1_fwd(
        x[0],
        _as_shuffled_bank(gate_up.data),
        _as_shuffled_bank(down.data),
        order.slots,
        order.block_experts,
        order.counts,
        out,
        order.top_k,
        kernelName=f"moe_ck2stages_gemm1_{tile}_MulABScaleShuffled_v3"
        "_Nswizzle0_Quant3_MulRoutedWeight0_silu_FP4X2_FP4X2_B16",
        w1_scale=_as_e8m0(gate_up.scales),
        a1_scale=x[1],
        block_m=order.block_m,
        quant_type=aiter.QuantType.per_1x32,
        activation=aiter.ActivationType.Silu,
        splitk=0,
        dst_type=out.dtype,
    )


def aiter_down_stage(
    hidden: Packed,
    gate_up: MXFP4Tensor,
    down: MXFP4Tensor,
    order: AiterSorting,
    out: torch.Tensor,
    kernel: str,
) -> None:
    """Sums the weighted projections into the zeroed `out`. `kernel` is a CK tile or a FlyDSL name."""
    import aiter

    routing = order.slots, order.block_experts, order.counts, out, order.top_k
    factors = {"w2_scale": _as_e8m0(down.scales), "a2_scale": hidden[1], "sorted_weights": order.weights}
    if flydsl := re.fullmatch(r"flydsl_moe2_afp4_wfp4_bf16_t(\d+)x(\d+)x(\d+)_(\w+)", kernel):
        from aiter.ops.flydsl.moe_kernels import flydsl_moe_stage2

        flydsl_moe_stage2(
            hidden[0],
            _as_shuffled_bank(down.data),
            *routing,
            tile_m=int(flydsl[1]),
            tile_n=int(flydsl[2]),
            tile_k=int(flydsl[3]),
            a_dtype="fp4",
            b_dtype="fp4",
            out_dtype="bf16",
            mode=flydsl[4],
            **factors,
        )
        return
    pipeline = "v1" if kernel == "64x32x32x128_1x1" else "v3"
    aiter.ck_moe_stage2_fwd(
        hidden[0],
        _as_shuffled_bank(gate_up.data),
        _as_shuffled_bank(down.data),
        *routing,
        kernelName=f"moe_ck2stages_gemm2_{kernel}_MulABScaleExpertWeightShuffled_{pipeline}"
        "_Nswizzle0_Quant3_MulRoutedWeight1_FP4X2_FP4X2_B16",
        block_m=order.block_m,
        quant_type=aiter.QuantType.per_1x32,
        activation=aiter.ActivationType.Silu,
        **factors,
    )


def aiter_own_linear(data: torch.Tensor, scales: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """aiter alone, as the GEMM leaderboard's reference calls it: the benchmark's peer."""
    import aiter
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    data, scales = _as_fp4(data), _as_e8m0(scales)

    def call(x: torch.Tensor) -> torch.Tensor:
        x_data, x_scales = dynamic_mxfp4_quant(x)
        x_data, x_scales = _as_fp4(x_data), _as_e8m0(e8m0_shuffle(x_scales))
        return aiter.gemm_a4w4(x_data, data, x_scales, scales, dtype=x.dtype, bpreshuffle=True)

    return call


def aiter_own_moe(
    gate_up: torch.Tensor,
    gate_up_scales: torch.Tensor,
    down: torch.Tensor,
    down_scales: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
) -> Callable[[torch.Tensor], torch.Tensor]:
    """aiter alone, as the MoE leaderboard's reference calls it: the benchmark's peer."""
    import aiter
    from aiter.fused_moe import fused_moe

    operands = _as_shuffled_bank(gate_up), _as_shuffled_bank(down), topk_weights.float(), topk_ids.int()
    options = {
        "activation": aiter.ActivationType.Silu,
        "quant_type": aiter.QuantType.per_1x32,
        "w1_scale": _as_e8m0(gate_up_scales),
        "w2_scale": _as_e8m0(down_scales),
    }
    return lambda x: fused_moe(x, *operands, **options)
