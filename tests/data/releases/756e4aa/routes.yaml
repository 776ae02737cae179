# The first matching row picks a call's route; a shape with no row gets its architecture's rule.
# See docs/routes.md for the format, and docs/gfx950.md and docs/hopper.md for the options.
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

sm_90:
  # Written by `fp4gemm tune contest llm moe --precision a4w4 --precision a16w4 --min-gain 0.5`.
  linear:
    - {m: 16, n: 2112, k: 7168, route: split_k, config: {block_m: 16, block_n: 192, splits: 8, groups_k: 1, resident: 1, steps: 1, ahead: true, pace: 1600, fp8: true, evict: true, stages: 6},
       source: measured, us: 10.56, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 16, n: 2112, k: 7168, precision: a16w4, route: split_k, config: {block_m: 16, block_n: 128, splits: 6, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 0, fp8: true, evict: true, stages: 5},
       source: measured, us: 12.02, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 16, n: 28672, k: 8192, route: two_pass, config: {block_m: 16, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1300, fp8: true, evict: true, batch: 1, staging_threads: 1024, share_sm: false, stages: 5},
       source: measured, us: 53.22, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 64, n: 28672, k: 8192, route: two_pass, config: {block_m: 64, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 1500, fp8: true, evict: true, batch: 2, staging_threads: 512, share_sm: false, stages: 5},
       source: measured, us: 54.86, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 16, n: 28672, k: 8192, precision: a16w4, route: two_pass, config: {block_m: 16, block_n: 256, splits: 1, groups_k: 1, resident: 1, steps: 1, ahead: true, pace: 1500, fp8: true, evict: true, batch: 1, staging_threads: 1024, share_sm: false, stages: 5},
       source: measured, us: 56.8, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 64, n: 28672, k: 8192, precision: a16w4, route: two_pass, config: {block_m: 64, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1300, fp8: true, evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 4},
       source: measured, us: 71.14, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 4, n: 2880, k: 512, route: direct, config: {block_m: 8, block_n: 32, warps_k: 4, steps: 1, evict: true},
       source: measured, us: 5.79, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 32, n: 2880, k: 512, route: split_k, config: {block_m: 16, block_n: 64, splits: 1, groups_k: 2, resident: 1, steps: 2, ahead: false, pace: 0, fp8: true, evict: true, stages: 1},
       source: measured, us: 6.13, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 4, n: 2880, k: 512, precision: a16w4, route: direct, config: {block_m: 8, block_n: 32, warps_k: 4, steps: 1, evict: true},
       source: measured, us: 5.58, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 32, n: 2880, k: 512, precision: a16w4, route: direct, config: {block_m: 16, block_n: 64, warps_k: 4, steps: 1, evict: true},
       source: measured, us: 6.22, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 256, n: 3072, k: 1536, route: two_pass, config: {block_m: 128, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1500, fp8: true, evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 5},
       source: measured, us: 10.66, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 256, n: 3072, k: 1536, precision: a16w4, route: two_pass, config: {block_m: 128, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 3, ahead: false, pace: 1500, fp8: true, evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 2},
       source: measured, us: 13.62, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 32, n: 4096, k: 512, route: direct, config: {block_m: 16, block_n: 64, warps_k: 4, steps: 1, evict: true},
       source: measured, us: 6.42, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 32, n: 4096, k: 512, precision: a16w4, route: direct, config: {block_m: 16, block_n: 64, warps_k: 4, steps: 1, evict: false},
       source: measured, us: 6.38, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 1, n: 7168, k: 16384, route: split_k, config: {block_m: 1, block_n: 64, splits: 2, groups_k: 2, resident: 2, steps: 1, ahead: true, pace: 0, fp8: true, evict: true, stages: 5},
       source: measured, us: 29.49, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 1, n: 7168, k: 16384, precision: a16w4, route: split_k, config: {block_m: 1, block_n: 128, splits: 2, groups_k: 2, resident: 1, steps: 1, ahead: false, pace: 1600, fp8: true, evict: true, stages: 5},
       source: measured, us: 30.58, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 64, n: 7168, k: 2048, route: two_pass, config: {block_m: 64, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 1500, fp8: true, evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 9},
       source: measured, us: 11.25, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 64, n: 7168, k: 2048, precision: a16w4, route: two_pass, config: {block_m: 64, block_n: 64, splits: 1, groups_k: 2, resident: 1, steps: 1, ahead: true, pace: 1500, fp8: true, evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 4},
       source: measured, us: 12.37, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 256, n: 8192, k: 8192, route: two_pass, config: {block_m: 128, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 4, ahead: false, pace: 1500, fp8: true, evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 2},
       source: measured, us: 35.14, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 4096, n: 8192, k: 8192, route: two_pass, config: {block_m: 256, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 0, fp8: true, evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 2},
       source: measured, us: 424.22, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 256, n: 8192, k: 8192, precision: a16w4, route: two_pass, config: {block_m: 128, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 1, ahead: false, pace: 1300, fp8: true, evict: true, batch: 2, staging_threads: 512, share_sm: true, stages: 5},
       source: measured, us: 55.65, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 4096, n: 8192, k: 8192, precision: a16w4, route: two_pass, config: {block_m: 256, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 1, ahead: false, pace: 0, fp8: true, evict: false, batch: 1, staging_threads: 256, share_sm: false, stages: 3},
       source: measured, us: 725.73, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
  moe:
    - {m: 512, n: 2048, k: 7168, experts: 33, top_k: 9, route: two_stage, config: {block_m: 144, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 128, down_teams: 1, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 2},
       source: measured, us: 471.44, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 512, n: 2048, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage, config: {block_m: 144, fp8: true, sort_threads: 512, up_block_n: 192, up_groups_k: 1, up_steps: 1, up_resident: 1, up_evict: true, down_block_n: 192, down_teams: 1, down_steps: 1, down_resident: 1, down_evict: true, down_turns: 3},
       source: measured, us: 676.91, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 16, n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, config: {block_m: 16, fp8: true, sort_threads: 512, up_block_n: 64, up_groups_k: 4, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 3, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 117.79, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 128, n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, config: {block_m: 48, fp8: true, sort_threads: 256, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1, up_evict: false, down_block_n: 64, down_teams: 3, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 275.74, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 512, n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, config: {block_m: 64, fp8: true, sort_threads: 1024, up_block_n: 192, up_groups_k: 1, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 318.93, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 16, n: 256, k: 7168, experts: 257, top_k: 9, precision: a16w4, route: two_stage, config: {block_m: 16, fp8: true, sort_threads: 512, up_block_n: 64, up_groups_k: 2, up_steps: 4, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 127.34, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 128, n: 256, k: 7168, experts: 257, top_k: 9, precision: a16w4, route: two_stage, config: {block_m: 16, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 2, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 128, down_teams: 2, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 2},
       source: measured, us: 298.83, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 512, n: 256, k: 7168, experts: 257, top_k: 9, precision: a16w4, route: two_stage, config: {block_m: 32, fp8: true, sort_threads: 512, up_block_n: 64, up_groups_k: 2, up_steps: 4, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 362.24, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 16, n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, config: {block_m: 16, fp8: true, sort_threads: 512, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 2, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 80.27, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 128, n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, config: {block_m: 48, fp8: true, sort_threads: 256, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 1, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 101.28, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 512, n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, config: {block_m: 144, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 2, down_steps: 1, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 182.38, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 16, n: 512, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage, config: {block_m: 16, fp8: true, sort_threads: 512, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 86.9, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 128, n: 512, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage, config: {block_m: 48, fp8: true, sort_threads: 512, up_block_n: 64, up_groups_k: 1, up_steps: 2, up_resident: 2, up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_resident: 1, down_evict: true, down_turns: 1},
       source: measured, us: 122.45, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
    - {m: 512, n: 512, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage, config: {block_m: 144, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1, up_evict: true, down_block_n: 128, down_teams: 1, down_steps: 1, down_resident: 1, down_evict: true, down_turns: 2},
       source: measured, us: 259.42, gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}
