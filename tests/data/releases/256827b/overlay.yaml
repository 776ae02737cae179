# Ours.
version: 2
machines:
  gpu: {gpu: Made up, versions: torch 2.11.0 triton 3.6.0}
gfx950:
  linear:
    - {m: 16, n: 5120, k: 2880, route: direct, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 16, block_n: 64, block_k: 256, num_warps: 2, num_stages: 2, waves_per_eu: 2, non_temporal: true,
                lds_stages: 3}}
    - {m: 32, n: 5120, k: 2880, route: split_k, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 32, block_n: 128, block_k: 512, num_warps: 4, num_stages: 2, waves_per_eu: 2, non_temporal: true,
                lds_stages: 0, splits: 6}}
    - {m: 512, n: 5120, k: 2880, route: two_pass, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 128, block_n: 128, block_k: 512, num_warps: 8, num_stages: 2, waves_per_eu: 2, non_temporal: false,
                lds_stages: 2}}
    - {m: 1024, n: 5120, k: 3072, route: hip_asm, config: {tile: 192x128}, source: measured, us: 12.5, machine: gpu}
  moe:
    - {m: 4, n: 768, k: 2048, experts: 128, top_k: 8, route: two_stage, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 16, busy_block_m: 16, num_stages: 2, waves_per_eu: 2, non_temporal: true, fp32_partials: false,
                fused_sort: true, block_n: 128, num_warps: 4, block_k: 256, lds_stages: 3, down_block_n: 128, down_num_warps: 4,
                down_block_k: 256, down_lds_stages: 3}}
    - {m: 512, n: 768, k: 2048, experts: 128, top_k: 8, route: two_stage, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 32, busy_block_m: 64, num_stages: 2, waves_per_eu: 2, non_temporal: true, fp32_partials: false,
                fused_sort: false, block_n: 128, num_warps: 4, block_k: 256, lds_stages: 3, down_block_n: 128, down_num_warps: 4,
                down_block_k: 256, down_lds_stages: 3}}
sm_90:
  linear:
    - {m: 4, n: 5120, k: 2880, route: direct, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 8, block_n: 32, warps_k: 4, steps: 1, evict: true}}
    - {m: 32, n: 5120, k: 2880, route: split_k, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 32, block_n: 192, splits: 4, groups_k: 1, resident: 1, steps: 1, ahead: false, fp8: true, stages: 6,
                pace: 0, evict: true}}
    - {m: 512, n: 5120, k: 2880, route: two_pass, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 176, block_n: 128, splits: 1, groups_k: 1, resident: 1, steps: 3, ahead: false, fp8: true, batch: 1,
                stages: 2, pace: 1500, evict: true, staging_threads: 256, share_sm: true}}
    - {m: 128, n: 5120, k: 2880, precision: a16w4, route: one_pass, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 128, block_n: 64, splits: 1, groups_k: 2, resident: 1, steps: 1, ahead: false, batch: 1, stages: 2,
                pace: 1500, evict: true, narrow: false}}
  moe:
    - {m: 1, n: 768, k: 2048, experts: 128, top_k: 8, route: two_stage, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 8, fp8: true, sort_threads: 512, up_block_n: 64, up_groups_k: 2, up_steps: 2, up_ahead: false,
                up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_ahead: false,
                down_resident: 1, down_evict: true, down_turns: 3, down_slabs: 1, fp32_partials: false, shared_sums: true,
                chunk: 16, down_pace: 0, joint_sums: false, prefetch_kb: 96, overlap: false, prepare_sms: 4, late_percent: 7}}
    - {m: 64, n: 768, k: 2048, experts: 128, top_k: 8, route: two_stage, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 32, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_ahead: false,
                up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_ahead: false,
                down_resident: 1, down_evict: true, down_turns: 3, down_slabs: 1, fp32_partials: false, shared_sums: true,
                chunk: 64, down_pace: 0, joint_sums: false, prefetch_kb: 96, overlap: false, prepare_sms: 4, late_percent: 7}}
    - {m: 512, n: 768, k: 2048, experts: 128, top_k: 8, route: two_stage, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 64, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_ahead: false,
                up_resident: 1, up_evict: true, down_block_n: 64, down_teams: 3, down_steps: 2, down_ahead: false,
                down_resident: 1, down_evict: true, down_turns: 3, down_slabs: 1, fp32_partials: false, shared_sums: false,
                chunk: 8192, down_pace: 0, joint_sums: false, prefetch_kb: 96, overlap: false, prepare_sms: 4, late_percent: 7}}
    - {m: 4096, n: 768, k: 2048, experts: 128, top_k: 8, route: two_stage, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 160, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_ahead: false,
                up_resident: 1, up_evict: true, down_turns: 0, down_block_n: 128, down_teams: 1, down_steps: 2, down_ahead: false,
                down_resident: 1, down_evict: true, down_slabs: 1, fp32_partials: false, shared_sums: false, chunk: 8192,
                down_pace: 0, joint_sums: false, prefetch_kb: 96, overlap: false, prepare_sms: 4, late_percent: 7}}
    - {m: 1024, n: 2880, k: 2880, experts: 32, top_k: 4, route: two_stage, source: measured, us: 12.5, machine: gpu,
       config: {block_m: 160, fp8: true, sort_threads: 512, up_block_n: 128, up_groups_k: 1, up_steps: 2, up_ahead: false,
                up_resident: 1, up_evict: true, down_turns: 0, down_block_n: 128, down_teams: 1, down_steps: 2, down_ahead: false,
                down_resident: 1, down_evict: true, down_slabs: 1, fp32_partials: false, shared_sums: false, chunk: 8192,
                down_pace: 0, joint_sums: false, prefetch_kb: 96, overlap: false, prepare_sms: 4, late_percent: 7}}
