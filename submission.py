"""Both of GPU MODE's MI355X leaderboards, served by the installed library.

The server has no fp4gemm. `fp4gemm submission build gemm|moe -o FILE` writes the file that it takes.
"""

import torch

from fp4gemm.tools.leaderboard.entries import BoardInput, gemm_entry, moe_entry


def custom_kernel(data: BoardInput) -> torch.Tensor:
    if len(data) == 5:
        return gemm_entry(data)
    if len(data) == 12:
        return moe_entry(data)
    raise ValueError(f"data has {len(data)} items; amd-mxfp4-mm gives 5 and amd-moe-mxfp4 gives 12")
