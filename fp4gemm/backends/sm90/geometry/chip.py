"""What an SM has."""

from fp4gemm.format.layouts import ceil_div

WARP_THREADS = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARPGROUP_WARPS * WARP_THREADS
MOST_WARPS = 32  # in a block
SCHEDULERS = 4
REGISTERS_PER_LANE = 512  # shared by the warps on one scheduler
REGISTER_GRANULE = 8
MOST_THREAD_REGISTERS = 255
MBARRIER_BYTES = 8
SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # by the system, for each block

# An MMA's fragment of y is 16 weight rows by 8 tokens, in fp32. A wgmma has one for each of its warps.
FRAGMENT_ROWS, FRAGMENT_TOKENS = 16, 8
FRAGMENT_BYTES = 4 * FRAGMENT_ROWS * FRAGMENT_TOKENS
WGMMA_ROWS = WARPGROUP_WARPS * FRAGMENT_ROWS


def shared_limit(resident: int) -> int:
    """For each of that many blocks on one SM."""
    return SM_SHARED_BYTES // resident - RESERVED_SHARED_BYTES


def register_share(registers: int, sharers: int) -> int:
    return registers // sharers // REGISTER_GRANULE * REGISTER_GRANULE


def thread_registers(warps_on_sm: int) -> int:
    return min(register_share(REGISTERS_PER_LANE, ceil_div(warps_on_sm, SCHEDULERS)), MOST_THREAD_REGISTERS)
