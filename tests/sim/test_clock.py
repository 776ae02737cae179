"""The clock sees structure. Each test changes one thing in a small kernel, and compares the estimates."""

import pytest
import torch

import fp4gemm.sim
from fp4gemm.sim.clock.chip import MI355X
from tests.sim.hip_harness import PRELUDE

pytestmark = pytest.mark.sim

TYPES = """
typedef unsigned Words __attribute__((ext_vector_type(4)));
typedef int Operand __attribute__((ext_vector_type(8)));
typedef float Sums __attribute__((ext_vector_type(4)));
#define KERNEL extern "C" __global__ __launch_bounds__(256) void kernel
"""
# Each step issues four loads. BETWEEN is what stands between them.
READER = """
KERNEL(const Words* in, Words* out, int steps, int stride) {
  SETUP;
  Words sum = 0;
  const Words* at = in + GROUP * stride + THREAD;
#pragma nounroll
  for (int step = 0; step < steps; step++, at += 1024) {
    Words a, b, c, d;
#define LOAD(to, from) asm volatile("global_load_dwordx4 %0, %1, off\\n" BETWEEN : "=&v"(to) : "v"(from))
    LOAD(a, at); LOAD(b, at + 256); LOAD(c, at + 512); LOAD(d, at + 768);
    asm volatile("s_waitcnt vmcnt(0)" : "+v"(a), "+v"(b), "+v"(c), "+v"(d));
    sum += a ^ b ^ c ^ d;
  }
  if (THREAD == 0) out[GROUP] = sum;
}
"""


def launch(source, groups, *arguments, execute=False, lanes=256):
    with fp4gemm.sim.gfx950(execute=execute, clock=True) as run:
        kernel = torch.cuda._compile_kernel(PRELUDE + TYPES + source, "kernel")
        kernel(grid=(groups, 1, 1), block=(lanes, 1, 1), args=list(arguments))
    [estimate] = run.estimate.kernels
    return estimate


def read(groups, steps, between="", setup="", shared=False, lanes=256):
    source = READER.replace("BETWEEN", f'"{between}"').replace("SETUP", setup)
    data = torch.empty(16384 * steps * (1 if shared else groups), dtype=torch.uint8)
    out = torch.empty(16 * groups, dtype=torch.uint8)
    return launch(source, groups, data, out, steps, 0 if shared else 1024 * steps, lanes=lanes)


def test_an_earlier_wait_raises_the_estimate():
    late, early = read(32, 32), read(32, 32, between="s_waitcnt vmcnt(0)")
    assert early.us > 2 * late.us and early.bound == "memory latency"


def test_a_wait_that_leaves_a_load_in_flight_lies_between():
    late, middle, early = (read(32, 32, between=f"s_waitcnt vmcnt({left})").us for left in (3, 1, 0))
    assert late * 1.1 < middle < early / 1.1


@pytest.mark.parametrize(
    ("setup", "resident"),
    [
        ('asm volatile("" ::: "v255", "a255")', 4),
        ('__shared__ char big[81000]; asm volatile("" :: "v"((unsigned)(long)big))', 2),
    ],
    ids=["registers", "lds"],
)
def test_more_registers_or_lds_lower_the_occupancy_and_raise_the_estimate(setup, resident):
    lean, fat = (read(8192, 4, "s_waitcnt vmcnt(0)", each, shared=True, lanes=64) for each in ("", setup))
    assert (lean.resident, fat.resident) == (32, resident) and fat.us > 1.5 * lean.us


def test_more_bytes_raise_the_estimate_at_about_the_speed_of_hbm():
    few, many = read(2048, 8), read(2048, 16)
    terabytes_a_second = 2048 * 8 * 16384 / (many.us - few.us) / 1e6
    assert many.bound == "HBM reads" and 5 < terabytes_a_second < 8


def test_bytes_that_workgroups_share_come_from_the_caches():
    own, shared = read(2048, 16), read(2048, 16, shared=True)
    assert shared.us < own.us / 2 and shared.causes.get("HBM reads", 0) < 1


def test_one_workgroup_past_a_full_chip_costs_a_round():
    full, over = (
        read(groups, 32, setup='asm volatile("" ::: "v255", "a255")', shared=True) for groups in (256, 257)
    )
    assert over.us > 1.2 * full.us


def test_the_matrix_cores_run_near_their_published_rate_and_fp8_at_half():
    source = """
    KERNEL(Sums* out, int steps) {
      Operand x = THREAD; Sums sums[4] = {};
      for (int step = 0; step < steps; step++)
        for (int i = 0; i < 16; i++)
          sums[i % 4] = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
              x + i % 4, x, sums[i % 4], FORMAT, 4, 0, 0, 0, 0);
      if (THREAD == 0) out[GROUP] = sums[0] + sums[1] + sums[2] + sums[3];
    }"""
    fp4, fp8 = (launch(source.replace("FORMAT", a), 512, torch.empty(2048), 200) for a in "40")
    petaflops = 512 * 4 * 200 * 16 * 2 * 16 * 16 * 128 / fp4.us / 1e9
    assert fp4.bound == "matrix cores" and 5 < petaflops < 10.1
    assert fp8.us / fp4.us == pytest.approx(2, rel=0.1)


def test_bank_conflicts_raise_the_estimate():
    source = """
    KERNEL(float* out, int stride) {
      __shared__ float cells[16384];
      float sum = 0, value;
      unsigned address = (unsigned long)(cells + THREAD * stride);
      for (int i = 0; i < 256; i++) {
        asm volatile("ds_read_b32 %0, %1\\ns_waitcnt lgkmcnt(0)" : "=v"(value) : "v"(address));
        sum += value;
      }
      out[THREAD] = sum;
    }"""
    spread, piled = (launch(source, 1, torch.empty(256), stride) for stride in (1, 64))
    assert piled.us > 2 * spread.us and piled.bound == "LDS bandwidth"


ROUTED = """
KERNEL(const int* steps, const Words* in, Words* out) {
  Words sum = 0;
#pragma nounroll
  for (int step = 0; step < steps[GROUP]; step++) sum += in[(GROUP * 64 + step) * 256 + THREAD];
  out[GROUP * 256 + THREAD] = sum;
}
"""


@pytest.mark.parametrize("busy", [0, 5, 63])
def test_one_long_workgroup_sets_the_time_wherever_it_is(busy):
    def estimate(steps):
        data, out = (torch.empty(64 * 4096 * size, dtype=torch.uint8) for size in (64, 1))
        return launch(ROUTED, 64, steps.int(), data, out).us

    one_busy = torch.ones(64).index_fill(0, torch.tensor(busy), 64)
    assert 5 * estimate(torch.ones(64)) < estimate(one_busy) <= estimate(torch.full((64,), 64))


@pytest.mark.parametrize("execute", [False, True])
def test_tables_are_written_once_and_bulk_data_only_when_executing(execute):
    source = """
    KERNEL(int* counts, float* bulk) {
      __atomic_fetch_add(counts + THREAD % 4, 1, __ATOMIC_RELAXED);
      bulk[GROUP * 256 + THREAD] = 1;
    }"""
    counts, bulk = torch.zeros(4, dtype=torch.int32), torch.zeros(300 * 256)
    launch(source, 300, counts, bulk, execute=execute)
    assert counts.tolist() == [300 * 64] * 4 and bulk.sum() == execute * len(bulk)


def test_an_index_is_followed_through_lds_that_held_bulk_data_before():
    source = """
    KERNEL(const int* in, int* out, const int* bulk, int* sink) {
      __shared__ int cells[256];
      cells[THREAD] = bulk[THREAD];
      BARRIER();
      sink[THREAD] = cells[255 - THREAD];
      BARRIER();
      cells[THREAD] = in[THREAD];
      BARRIER();
      out[cells[255 - THREAD]] = THREAD;
    }"""
    order, out = torch.randperm(256, generator=torch.Generator().manual_seed(0)).int(), torch.zeros(256).int()
    launch(source, 1, order, out, torch.full((256,), 1e30), torch.empty(256))
    assert out.equal(order.flip(0).argsort().int())


def test_a_branch_or_address_from_bulk_data_does_not_depend_on_what_the_memory_holds():
    source = """
    KERNEL(const float* in, const float* lookup, float* out) {
      float value = in[THREAD];
      if (value > 0) out[THREAD] = lookup[(int)value];
    }"""
    estimates = [
        launch(source, 1, torch.full((256,), x), torch.empty(4), torch.empty(256)) for x in (-1.0, 1e9)
    ]
    assert estimates[0] == estimates[1]


def test_a_loop_that_waits_for_another_workgroup_is_an_error(monkeypatch):
    monkeypatch.setattr("fp4gemm.sim.clock.walk._MOST_INSTRUCTIONS", 1000)
    with pytest.raises(fp4gemm.sim.SimulationError, match="cannot follow a loop that waits"):
        launch("KERNEL(volatile int* flag) { while (!flag[THREAD]) {} }", 1, torch.zeros(256).int())


def test_a_run_without_the_clock_says_how_to_get_one():
    with fp4gemm.sim.gfx950() as run, pytest.raises(ValueError, match="clock=True"):
        print(run.estimate)


def test_the_chip_has_at_most_sixteen_constants():
    assert len(MI355X) <= 16 and min(MI355X) > 0
