"""The config options of gfx950's Triton routes. The portable routes take such configs too."""

TILE_OPTIONS = {
    "block_m": (4, 8, 16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k": (128, 256, 512, 1024),
    "num_warps": (1, 2, 4, 8),
    "num_stages": (1, 2, 3),
    "lds_stages": range(9),
    "waves_per_eu": range(9),
    "non_temporal": (False, True),
}
# MoE's down GEMM has its own of each of these.
STAGE_OPTIONS = ("block_n", "block_k", "num_warps", "lds_stages")
MOE_OPTIONS = {
    **TILE_OPTIONS,
    "block_m": (16, 32, 64, 128),
    "busy_block_m": (16, 32, 64, 128, 256),
    "block_n": (64, 128, 256),  # gate and up rows together
    **{f"down_{option}": TILE_OPTIONS[option] for option in STAGE_OPTIONS},
    "fused_sort": (False, True),
    "combine_tokens": (0, 64, 128, 256, 512),
    "fp32_partials": (False, True),
}
