"""What the portable kernels need to know of a GPU."""

from fp4gemm.backends.route import Config
from fp4gemm.target import Target

USUAL_COMPUTE_UNITS = 128
_KB = 1024
# A block's shared memory, for asking about a GPU that is not in this machine. Any other has at least 64 KB.
_SHARED_BYTES = {
    **dict.fromkeys(("sm_80", "sm_87"), 163 * _KB),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 99 * _KB),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103"), 227 * _KB),
    "gfx950": 160 * _KB,
}


def shared_bytes_of(target: Target) -> int:
    return target.shared_bytes or _SHARED_BYTES.get(target.arch, 64 * _KB)


def capability(target: Target) -> int:
    """80 for sm_80, and 0 for a GPU that is not NVIDIA's."""
    return int(target.arch.removeprefix("sm_")) if target.arch.startswith("sm_") else 0


def _fills_warpgroups(tile: Config) -> bool:
    return tile.get("warps_k", 1) == 1 and tile["block_n"] >= 64 and tile["num_warps"] >= 4


def keeps_weights_in_registers(target: Target, tile: Config) -> bool:
    """So with mma.sync and wgmma. sm_100's larger MMA, and AMD's, may pass them through shared memory."""
    return capability(target) >= 80 and not (100 <= capability(target) < 120 and _fills_warpgroups(tile))


def uses_wgmma(target: Target, tile: Config) -> bool:
    return capability(target) == 90 and _fills_warpgroups(tile)
