# Ours.
version: 1
gfx950:
  linear:
    - {m: [1, 47], n: 5120, k: 2880, layout: aiter, route: direct, config: {block_m: 32}, source: estimated}
    - {m: 48, n: 5120, k: 2880, route: split_k, config: {block_m: 64, block_n: 128, block_k: 256, num_warps: 4, num_stages: 2, waves_per_eu: 2, non_temporal: true, splits: 12},
       source: measured, us: 12.5, gpu: 'Made up #1', versions: torch 2.11.0 triton 3.6.0}
    - {m: [49, 64], n: 5120, k: 2880, layout: aiter, route: direct, config: {block_m: 32}, source: estimated}
sm_90:
  linear:
    - {m: 48, n: 5120, k: 2880, route: split_k, config: {block_m: 16, block_n: 256, splits: 2, groups_k: 1, resident: 1, steps: 2, ahead: false, fp8: true, stages: 3, pace: 0, evict: true},
       source: measured, us: 9.25, gpu: 'Made up, too', versions: torch 2.11.0 triton 3.6.0}
