# The first matching row picks a call's route; a shape with no row gets its architecture's rule.
# See docs/routes.md for the format, and docs/gfx950.md for gfx950's options.
version: 1

gfx950:
  # "published" rows are those of entries to GPU MODE's amd-mxfp4-mm leaderboard, each at the top of its M range.
  # "estimated" rows have never been timed.
  linear:
    # The benchmark shapes. For the first, the published tile has block_m 4, which compiles to worse code here.
    - {m: [1, 8], n: 2880, k: 512, route: direct, source: estimated,
       config: {block_m: 8, block_n: 128, block_k: 256, num_warps: 4, num_stages: 2, waves_per_eu: 1, non_temporal: true}}
    - {m: [9, 16], n: 2112, k: 7168, route: split_k, source: published,
       config: {block_m: 16, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 3, non_temporal: true, splits: 14}}
    - {m: [1, 32], n: 4096, k: 512, route: direct, source: published,
       config: {block_m: 16, block_n: 32, block_k: 256, num_warps: 4, num_stages: 3, waves_per_eu: 3, non_temporal: true}}
    - {m: [9, 32], n: 2880, k: 512, route: direct, source: published,
       config: {block_m: 8, block_n: 128, block_k: 256, num_warps: 4, num_stages: 2, waves_per_eu: 2, non_temporal: false}}
    - {m: [33, 64], n: 7168, k: 2048, route: direct, source: published,
       config: {block_m: 16, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 2, non_temporal: true}}
    - {m: [129, 256], n: 3072, k: 1536, route: hip_asm, config: {tile: 32x128}, source: published}
    # The test shapes.
    - {m: [1, 8], n: 2112, k: 7168, route: hip_asm, config: {tile: 32x128}, source: published}
    - {m: [9, 64], n: 3072, k: 1536, route: hip_asm, config: {tile: 64x128}, source: published}
    - {m: [129, 256], n: 2880, k: 512, route: hip_asm, config: {tile: 32x384}, source: published}

  # The benchmark shapes of amd-moe-mxfp4: DeepSeek-R1 with its shared expert counted in experts and top_k.
  moe:
    - {m: [1, 16], n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 16, busy_block_m: 16, block_n: 128, block_k: 512, down_block_n: 256, down_block_k: 256, non_temporal: true}}
    - {m: [65, 128], n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 16, busy_block_m: 128, block_n: 128, block_k: 512, down_block_n: 256, down_block_k: 256, non_temporal: true}}
    - {m: [257, 512], n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 32, busy_block_m: 128, block_n: 128, block_k: 512, down_block_n: 256, down_block_k: 256, non_temporal: true}}
    - {m: [1, 16], n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 16, busy_block_m: 16, block_n: 64, block_k: 512, down_block_n: 256, down_block_k: 512, non_temporal: true}}
    - {m: [65, 128], n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 64, busy_block_m: 128, block_n: 128, block_k: 256, down_block_n: 256, down_block_k: 256, non_temporal: true}}
    - {m: [257, 512], n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 32, busy_block_m: 128, block_n: 128, block_k: 512, down_block_n: 256, down_block_k: 512, non_temporal: true}}
    - {m: [257, 512], n: 2048, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 32, busy_block_m: 128, block_n: 256, block_k: 512, down_block_n: 256, down_block_k: 512, non_temporal: true}}
