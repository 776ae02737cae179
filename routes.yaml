# The first matching row picks a call's route; a shape with no row gets its architecture's rule.
# See docs/routes.md for the format, and docs/gfx950.md and docs/hopper.md for the options.
version: 2

# What the measured rows were timed on.
machines:
  h100: {gpu: H100 80GB HBM3, versions: torch 2.11.0+cu130 triton 3.6.0}

gfx950:
  # "published" rows are those of entries to GPU MODE's amd-mxfp4-mm leaderboard, each at the top of its M range.
  # "estimated" rows have never been timed.
  linear:
    # The benchmark shapes.
    - {m: [1, 8], n: 2880, k: 512, route: direct, source: estimated,
       config: {block_m: 4, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 1, non_temporal: true,
                lds_stages: 0}}
    - {m: [9, 16], n: 2112, k: 7168, route: split_k, source: published,
       config: {block_m: 16, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 3, non_temporal: true,
                splits: 14}}
    - {m: [1, 32], n: 4096, k: 512, route: direct, source: estimated,
       config: {block_m: 4, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 1, non_temporal: false,
                lds_stages: 0}}
    - {m: [9, 32], n: 2880, k: 512, route: direct, source: estimated,
       config: {block_m: 4, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 1, non_temporal: false,
                lds_stages: 0}}
    - {m: [33, 64], n: 7168, k: 2048, route: direct, source: estimated,
       config: {block_m: 16, block_n: 128, block_k: 1024, num_warps: 4, num_stages: 1, waves_per_eu: 1, non_temporal: true,
                lds_stages: 0}}
    - {m: [129, 256], n: 3072, k: 1536, route: direct, source: published,
       config: {block_m: 16, block_n: 256, block_k: 512, num_warps: 8, num_stages: 2, waves_per_eu: 2, non_temporal: false,
                lds_stages: 0}}
    # The test shapes. The published choice, hip_asm, is estimated to take 1.3 to 2 times as long.
    - {m: [1, 8], n: 2112, k: 7168, route: split_k, source: estimated,
       config: {block_m: 16, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 3, non_temporal: true,
                splits: 14}}
    - {m: [9, 64], n: 3072, k: 1536, route: direct, source: estimated,
       config: {block_m: 16, block_n: 64, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 2, non_temporal: false,
                lds_stages: 0}}
    - {m: [129, 256], n: 2880, k: 512, route: direct, source: estimated,
       config: {block_m: 32, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 2, non_temporal: false}}

  # The benchmark shapes of amd-moe-mxfp4: DeepSeek-R1 with its shared expert counted in experts and top_k.
  moe:
    - {m: [9, 16], n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 16, busy_block_m: 16, block_n: 128, block_k: 256, num_warps: 4, lds_stages: 3, non_temporal: true,
                combine_tokens: 64}}
    - {m: [65, 128], n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 16, busy_block_m: 16, block_n: 64, block_k: 256, num_warps: 2, lds_stages: 4, non_temporal: true,
                combine_tokens: 128}}
    - {m: [257, 512], n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 32, busy_block_m: 32, block_n: 64, block_k: 256, num_warps: 2, lds_stages: 4, non_temporal: true,
                combine_tokens: 512}}
    - {m: [9, 16], n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 16, busy_block_m: 16, block_n: 64, block_k: 256, num_warps: 2, lds_stages: 3, non_temporal: true,
                combine_tokens: 64}}
    - {m: [65, 128], n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 32, busy_block_m: 64, block_n: 128, block_k: 256, num_warps: 4, lds_stages: 3, non_temporal: false,
                combine_tokens: 128}}
    - {m: [257, 512], n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 128, busy_block_m: 128, block_n: 256, block_k: 256, num_warps: 8, lds_stages: 3, non_temporal: false,
                down_block_n: 128, down_block_k: 512, down_num_warps: 8, down_lds_stages: 1}}
    - {m: [257, 512], n: 2048, k: 7168, experts: 33, top_k: 9, route: two_stage, source: estimated,
       config: {block_m: 128, busy_block_m: 256, block_n: 128, block_k: 256, num_warps: 8, lds_stages: 3, non_temporal: false,
                down_block_n: 256, down_block_k: 256, down_num_warps: 8, down_lds_stages: 2}}

sm_90:
  # To tune these again: `fp4gemm tune contest llm moe --precision a4w4 --precision a16w4 --min-gain 0.5`.
  # The a8w4 rows have the configs that won in a4w4, whose kernels differ only in the format of the tokens.
  linear:
    - {m: 16, n: 2112, k: 7168, route: split_k, source: measured, us: 10.56, machine: h100,
       config: {block_m: 16, block_n: 192, splits: 8, groups_k: 1, resident: 1, steps: 1, ahead: true, pace: 1600, fp8: true,
                evict: true, stages: 6}}
    - {m: 16, n: 2112, k: 7168, precision: a16w4, route: split_k, source: measured, us: 11.2, machine: h100,
       config: {block_m: 16, block_n: 128, splits: 6, groups_k: 1, resident: 1, steps: 1, ahead: false, pace: 1600, fp8: true,
                evict: true, stages: 9}}
    - {m: 16, n: 28672, k: 8192, route: two_pass, source: measured, us: 53.22, machine: h100,
       config: {block_m: 16, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1300, fp8: true,
                evict: true, batch: 1, staging_threads: 1024, share_sm: false, stages: 5}}
    - {m: 64, n: 28672, k: 8192, route: two_pass, source: measured, us: 54.86, machine: h100,
       config: {block_m: 64, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 1500, fp8: true,
                evict: true, batch: 2, staging_threads: 512, share_sm: false, stages: 5}}
    - {m: 16, n: 28672, k: 8192, precision: a16w4, route: two_pass, source: measured, us: 56.8, machine: h100,
       config: {block_m: 16, block_n: 256, splits: 1, groups_k: 1, resident: 1, steps: 1, ahead: true, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 1024, share_sm: false, stages: 5}}
    - {m: 64, n: 28672, k: 8192, precision: a16w4, route: two_pass, source: measured, us: 71.14, machine: h100,
       config: {block_m: 64, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1300, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 4}}
    - {m: 4, n: 2880, k: 512, route: direct, source: measured, us: 5.79, machine: h100,
       config: {block_m: 8, block_n: 32, warps_k: 4, steps: 1, evict: true}}
    - {m: 32, n: 2880, k: 512, route: split_k, source: measured, us: 6.13, machine: h100,
       config: {block_m: 16, block_n: 64, splits: 1, groups_k: 2, resident: 1, steps: 2, ahead: false, pace: 0, fp8: true,
                evict: true, stages: 1}}
    - {m: 4, n: 2880, k: 512, precision: a16w4, route: direct, source: measured, us: 5.58, machine: h100,
       config: {block_m: 8, block_n: 32, warps_k: 4, steps: 1, evict: true}}
    - {m: 32, n: 2880, k: 512, precision: a16w4, route: direct, source: measured, us: 6.22, machine: h100,
       config: {block_m: 16, block_n: 64, warps_k: 4, steps: 1, evict: true}}
    - {m: 256, n: 3072, k: 1536, route: two_pass, source: measured, us: 10.66, machine: h100,
       config: {block_m: 128, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 5}}
    - {m: 256, n: 3072, k: 1536, precision: a16w4, route: two_pass, source: measured, us: 13.62, machine: h100,
       config: {block_m: 128, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 3, ahead: false, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 2}}
    - {m: 32, n: 4096, k: 512, route: direct, source: measured, us: 6.42, machine: h100,
       config: {block_m: 16, block_n: 64, warps_k: 4, steps: 1, evict: true}}
    - {m: 32, n: 4096, k: 512, precision: a16w4, route: direct, source: measured, us: 6.38, machine: h100,
       config: {block_m: 16, block_n: 64, warps_k: 4, steps: 1, evict: false}}
    - {m: 1, n: 7168, k: 16384, route: split_k, source: measured, us: 29.49, machine: h100,
       config: {block_m: 1, block_n: 64, splits: 2, groups_k: 2, resident: 2, steps: 1, ahead: true, pace: 0, fp8: true,
                evict: true, stages: 5}}
    - {m: 1, n: 7168, k: 16384, precision: a16w4, route: split_k, source: measured, us: 30.58, machine: h100,
       config: {block_m: 1, block_n: 128, splits: 2, groups_k: 2, resident: 1, steps: 1, ahead: false, pace: 1600, fp8: true,
                evict: true, stages: 5}}
    - {m: 64, n: 7168, k: 2048, route: two_pass, source: measured, us: 11.25, machine: h100,
       config: {block_m: 64, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 9}}
    - {m: 64, n: 7168, k: 2048, precision: a16w4, route: two_pass, source: measured, us: 12.37, machine: h100,
       config: {block_m: 64, block_n: 64, splits: 1, groups_k: 2, resident: 1, steps: 1, ahead: true, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 4}}
    - {m: 256, n: 8192, k: 8192, route: two_pass, source: measured, us: 35.14, machine: h100,
       config: {block_m: 128, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 4, ahead: false, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 2}}
    - {m: 4096, n: 8192, k: 8192, route: two_pass, source: measured, us: 424.22, machine: h100,
       config: {block_m: 256, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 0, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 2}}
    - {m: 4096, n: 8192, k: 8192, precision: a16w4, route: two_pass, source: measured, us: 725.73, machine: h100,
       config: {block_m: 256, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 1, ahead: false, pace: 0, fp8: true,
                evict: false, batch: 1, staging_threads: 256, share_sm: false, stages: 3}}
    - {m: 16, n: 2112, k: 7168, precision: a8w4, route: split_k, source: estimated,
       config: {block_m: 16, block_n: 192, splits: 8, groups_k: 1, resident: 1, steps: 1, ahead: true, pace: 1600, fp8: true,
                evict: true, stages: 6}}
    - {m: 16, n: 28672, k: 8192, precision: a8w4, route: two_pass, source: estimated,
       config: {block_m: 16, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1300, fp8: true,
                evict: true, batch: 1, staging_threads: 1024, share_sm: false, stages: 5}}
    - {m: 64, n: 28672, k: 8192, precision: a8w4, route: two_pass, source: estimated,
       config: {block_m: 64, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 1500, fp8: true,
                evict: true, batch: 2, staging_threads: 512, share_sm: false, stages: 5}}
    - {m: 4, n: 2880, k: 512, precision: a8w4, route: direct, source: estimated,
       config: {block_m: 8, block_n: 32, warps_k: 4, steps: 1, evict: true}}
    - {m: 32, n: 2880, k: 512, precision: a8w4, route: split_k, source: estimated,
       config: {block_m: 16, block_n: 64, splits: 1, groups_k: 2, resident: 1, steps: 2, ahead: false, pace: 0, fp8: true,
                evict: true, stages: 1}}
    - {m: 256, n: 3072, k: 1536, precision: a8w4, route: two_pass, source: estimated,
       config: {block_m: 128, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 5}}
    - {m: 32, n: 4096, k: 512, precision: a8w4, route: direct, source: estimated,
       config: {block_m: 16, block_n: 64, warps_k: 4, steps: 1, evict: true}}
    - {m: 1, n: 7168, k: 16384, precision: a8w4, route: split_k, source: estimated,
       config: {block_m: 1, block_n: 64, splits: 2, groups_k: 2, resident: 2, steps: 1, ahead: true, pace: 0, fp8: true,
                evict: true, stages: 5}}
    - {m: 64, n: 7168, k: 2048, precision: a8w4, route: two_pass, source: estimated,
       config: {block_m: 64, block_n: 64, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 9}}
    - {m: 256, n: 8192, k: 8192, precision: a8w4, route: two_pass, source: estimated,
       config: {block_m: 128, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 4, ahead: false, pace: 1500, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: true, stages: 2}}
    - {m: 4096, n: 8192, k: 8192, precision: a8w4, route: two_pass, source: estimated,
       config: {block_m: 256, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, pace: 0, fp8: true,
                evict: true, batch: 1, staging_threads: 512, share_sm: false, stages: 2}}
    # Llama 3 8B's decode, where these beat the rule by 4% or more. Each was timed at its top M, back to back in a graph,
    # and `us` includes an elementwise kernel of 1.1 to 1.4 us before it.
    - {m: 1, n: 4096, k: 4096, precision: a16w4, route: split_k,
       source: measured, us: 6.93, machine: h100,
       config: {block_m: 1, block_n: 64, splits: 2, groups_k: 2, resident: 1, steps: 2, ahead: false, fp8: true, stages: 4,
                pace: 1600, evict: true}}
    - {m: [9, 16], n: 4096, k: 4096, precision: a16w4, route: two_pass,
       source: measured, us: 7.7, machine: h100,
       config: {block_m: 16, block_n: 64, splits: 2, groups_k: 2, resident: 1, steps: 1, ahead: true, fp8: true, batch: 1,
                stages: 8, pace: 1500, evict: true, staging_threads: 1024, share_sm: false}}
    - {m: [9, 16], n: 4096, k: 14336, precision: a16w4, route: two_pass,
       source: measured, us: 16.09, machine: h100,
       config: {block_m: 16, block_n: 64, splits: 2, groups_k: 2, resident: 1, steps: 2, ahead: false, fp8: true, batch: 1,
                stages: 3, pace: 1500, evict: true, staging_threads: 1024, share_sm: false}}
    - {m: [9, 16], n: 28672, k: 4096, precision: a16w4, route: two_pass,
       source: measured, us: 26.35, machine: h100,
       config: {block_m: 16, block_n: 256, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: false, fp8: true, batch: 1,
                stages: 3, pace: 1500, evict: true, staging_threads: 1024, share_sm: false}}
    - {m: [49, 64], n: 28672, k: 4096, precision: a16w4, route: two_pass,
       source: measured, us: 33.5, machine: h100,
       config: {block_m: 64, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 2, ahead: true, fp8: true, batch: 1,
                pace: 1500, evict: true, staging_threads: 512, share_sm: false, stages: 4}}
    - {m: [9, 16], n: 4096, k: 4096, precision: a8w4, route: split_k,
       source: measured, us: 7.11, machine: h100,
       config: {block_m: 16, block_n: 64, splits: 2, groups_k: 2, resident: 1, steps: 2, ahead: false, fp8: true, stages: 4,
                pace: 1600, evict: true}}
    - {m: [49, 64], n: 4096, k: 4096, precision: a8w4, route: two_pass,
       source: measured, us: 8.25, machine: h100,
       config: {block_m: 64, block_n: 64, splits: 2, groups_k: 1, resident: 1, steps: 1, ahead: true, fp8: true, batch: 1,
                stages: 16, pace: 1500, evict: true, staging_threads: 512, share_sm: false}}
    - {m: [9, 16], n: 4096, k: 14336, precision: a8w4, route: two_pass,
       source: measured, us: 15.02, machine: h100,
       config: {block_m: 16, block_n: 64, splits: 2, groups_k: 2, resident: 1, steps: 2, ahead: false, fp8: true, batch: 1,
                stages: 3, pace: 1500, evict: true, staging_threads: 1024, share_sm: false}}
    - {m: [49, 64], n: 6144, k: 4096, precision: a8w4, route: two_pass,
       source: measured, us: 9.72, machine: h100,
       config: {block_m: 64, block_n: 64, splits: 1, groups_k: 2, resident: 1, steps: 1, ahead: true, fp8: true, batch: 1,
                stages: 7, pace: 1500, evict: true, staging_threads: 512, share_sm: false}}
  moe:
    - {m: 16, n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: measured, us: 111.1, machine: h100,
       config: {block_m: 16, fp8: true, up_block_n: 64, up_groups_k: 4, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_evict: true,
                down_turns: 1, down_pace: 1500}}
    - {m: 128, n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: measured, us: 263.5, machine: h100,
       config: {block_m: 48, fp8: true, up_block_n: 256, up_groups_k: 1, up_steps: 2, up_resident: 1,
                up_evict: false, down_block_n: 64, down_teams: 3, down_steps: 2, down_evict: true,
                down_turns: 1, down_pace: 1500}}
    - {m: 512, n: 256, k: 7168, experts: 257, top_k: 9, route: two_stage, source: measured, us: 288.4, machine: h100,
       config: {block_m: 32, fp8: true, up_block_n: 128, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_evict: true,
                down_turns: 1, shared_sums: true, overlap: true, prepare_sms: 2, late_percent: 7}}
    - {m: 16, n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: measured, us: 75.8, machine: h100,
       config: {block_m: 8, fp8: true, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 4, down_evict: true,
                down_turns: 1, shared_sums: true}}
    - {m: 128, n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: measured, us: 87.9, machine: h100,
       config: {block_m: 48, fp8: true, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 4, down_evict: true,
                down_turns: 1, shared_sums: true, overlap: true, prepare_sms: 1, late_percent: 7}}
    - {m: 512, n: 512, k: 7168, experts: 33, top_k: 9, route: two_stage, source: measured, us: 146.7, machine: h100,
       config: {block_m: 144, fp8: true, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 2, down_steps: 2, down_evict: true,
                down_turns: 1, shared_sums: true, overlap: true, prepare_sms: 4, late_percent: 12}}
    - {m: 512, n: 2048, k: 7168, experts: 33, top_k: 9, route: two_stage, source: measured, us: 439.6, machine: h100,
       config: {block_m: 144, fp8: true, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 128, down_teams: 1, down_steps: 2, down_evict: true,
                down_turns: 2, overlap: true, prepare_sms: 4, late_percent: 0, joint_sums: true}}
    - {m: 16, n: 256, k: 7168, experts: 257, top_k: 9, precision: a8w4, route: two_stage,
       source: measured, us: 111.0, machine: h100,
       config: {block_m: 16, fp8: true, up_block_n: 64, up_groups_k: 4, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_evict: true,
                down_turns: 1, down_pace: 1500}}
    - {m: 128, n: 256, k: 7168, experts: 257, top_k: 9, precision: a8w4, route: two_stage,
       source: measured, us: 267.9, machine: h100,
       config: {block_m: 48, fp8: true, up_block_n: 256, up_groups_k: 1, up_steps: 2, up_resident: 1,
                up_evict: false, down_block_n: 64, down_teams: 3, down_steps: 2, down_evict: true,
                down_turns: 1, down_pace: 1500}}
    - {m: 512, n: 256, k: 7168, experts: 257, top_k: 9, precision: a8w4, route: two_stage,
       source: measured, us: 290.6, machine: h100,
       config: {block_m: 32, fp8: true, up_block_n: 128, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_evict: true,
                down_turns: 1, shared_sums: true, overlap: true, prepare_sms: 2, late_percent: 7}}
    - {m: 16, n: 512, k: 7168, experts: 33, top_k: 9, precision: a8w4, route: two_stage,
       source: measured, us: 76.1, machine: h100,
       config: {block_m: 8, fp8: true, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 4, down_evict: true,
                down_turns: 1, shared_sums: true}}
    - {m: 128, n: 512, k: 7168, experts: 33, top_k: 9, precision: a8w4, route: two_stage,
       source: measured, us: 92.5, machine: h100,
       config: {block_m: 48, fp8: true, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 4, down_evict: true,
                down_turns: 1, shared_sums: true}}
    - {m: 512, n: 512, k: 7168, experts: 33, top_k: 9, precision: a8w4, route: two_stage,
       source: measured, us: 146.4, machine: h100,
       config: {block_m: 144, fp8: true, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 2, down_steps: 2, down_evict: true,
                down_turns: 1, shared_sums: true, overlap: true, prepare_sms: 4, late_percent: 12}}
    - {m: 512, n: 2048, k: 7168, experts: 33, top_k: 9, precision: a8w4, route: two_stage,
       source: measured, us: 443.4, machine: h100,
       config: {block_m: 144, fp8: true, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 128, down_teams: 1, down_steps: 2, down_evict: true,
                down_turns: 2, overlap: true, prepare_sms: 4, late_percent: 0, joint_sums: true}}
    - {m: 16, n: 256, k: 7168, experts: 257, top_k: 9, precision: a16w4, route: two_stage,
       source: measured, us: 122.5, machine: h100,
       config: {block_m: 16, fp8: true, up_block_n: 64, up_groups_k: 2, up_steps: 4, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_evict: true,
                down_turns: 1}}
    - {m: 128, n: 256, k: 7168, experts: 257, top_k: 9, precision: a16w4, route: two_stage,
       source: measured, us: 294.2, machine: h100,
       config: {block_m: 16, fp8: true, up_block_n: 128, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 128, down_teams: 2, down_steps: 2, down_evict: true,
                down_turns: 2}}
    - {m: 512, n: 256, k: 7168, experts: 257, top_k: 9, precision: a16w4, route: two_stage,
       source: measured, us: 355.7, machine: h100,
       config: {block_m: 32, fp8: true, up_block_n: 64, up_groups_k: 2, up_steps: 4, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_evict: true,
                down_turns: 1, overlap: true, late_percent: 7}}
    - {m: 16, n: 512, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage,
       source: measured, us: 81.5, machine: h100,
       config: {block_m: 16, fp8: true, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 64, down_teams: 4, down_steps: 2, down_evict: true,
                down_turns: 1}}
    - {m: 128, n: 512, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage,
       source: measured, us: 120.8, machine: h100,
       config: {block_m: 48, fp8: true, up_block_n: 64, up_groups_k: 1, up_steps: 2, up_resident: 2,
                up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_evict: true,
                down_turns: 1}}
    - {m: 512, n: 512, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage,
       source: measured, us: 232.7, machine: h100,
       config: {block_m: 144, fp8: true, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_resident: 1,
                up_evict: true, down_block_n: 128, down_teams: 1, down_steps: 1, down_evict: true,
                down_turns: 2, overlap: true, prepare_sms: 4, late_percent: 12, joint_sums: true}}
    - {m: 512, n: 2048, k: 7168, experts: 33, top_k: 9, precision: a16w4, route: two_stage,
       source: measured, us: 665.1, machine: h100,
       config: {block_m: 144, fp8: true, up_block_n: 128, up_groups_k: 1, up_steps: 1, up_resident: 1,
                up_evict: true, down_block_n: 128, down_teams: 1, down_steps: 1, down_evict: true,
                down_turns: 2, up_ahead: true, down_ahead: true, overlap: true, prepare_sms: 4, late_percent: 0,
                joint_sums: true}}
