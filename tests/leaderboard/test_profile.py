"""`fp4gemm profile`, on a shape, on a built file and on other people's kernels."""

import json
import re
from itertools import pairwise

import pytest

import fp4gemm
from tests.cli.invoke import invoke
from tests.leaderboard.invoke import edited

pytestmark = pytest.mark.sim

# One workgroup sums rows of A. A load is asked for AHEAD steps before its use.
PIPELINED = '''#!POPCORN leaderboard amd-mxfp4-mm
import torch

SOURCE = """#define AHEAD 1
extern "C" __global__ void __launch_bounds__(64) rows(const float* in, float* out) {
  float total = 0, next = in[threadIdx.x], value;
#pragma nounroll
  for (int step = 0; step < 64; step++) {
    if (AHEAD) value = next;
    next = in[64 * (step + AHEAD) + threadIdx.x];
    __builtin_amdgcn_sched_barrier(0);
    if (!AHEAD) value = next;
    total += value;  // \\x1b[2J
    for (int turn = 0; turn < 400; turn++) asm volatile("v_mul_f32 %0, %0, %0" : "+v"(total));
    __builtin_amdgcn_sched_barrier(0);
  }
  out[threadIdx.x] = total;
}"""

def custom_kernel(data):
    torch.cuda._compile_kernel(SOURCE, "rows")(block=(64, 1, 1), args=[data[0], data[1]])
'''
SHAPE = "--shape 64x7168x2048"
RING = "--shape 64x256x7168"


def profile(arguments):
    return json.loads(invoke(f"profile {arguments} --json"))


def with_stages(built, folder, stages):
    """The built file, in which a shape with no row takes the LDS ring with so many stages."""
    row = (
        "block_m=64, block_n=128, block_k=256, num_warps=4, num_stages=2, waves_per_eu=1, non_temporal=False"
    )
    change = (
        "\nROWS = {\n",
        f'\nROWS = {{\n    (64, 256, 7168): ("direct", dict({row}, lds_stages={stages})),\n',
    )
    (path := folder / f"stages{stages}.py").write_text(edited(built["gemm"], change), encoding="utf-8")
    return path


def test_with_a_stage_removed_it_names_the_line_that_now_waits(built, tmp_path):
    two, one = (with_stages(built, tmp_path, stages) for stages in (2, 1))
    before, after = (call["launches"][0] for call in profile(f"{two} {one} {RING}"))
    lines = one.read_text(encoding="utf-8").split("\n")
    wait = 1 + next(at for at, line in enumerate(lines) if "wait_group(stages - 1 if refills else 0)" in line)

    def waited(launch):
        return sum(stall["us"] for stall in launch["stalls"] if stall["at"]["source"]["line"] == wait)

    longest = after["stalls"][0]
    assert (longest["at"]["source"]["file"], longest["at"]["source"]["line"]) == ("stages1.py", wait)
    assert longest["at"]["source"]["text"] == lines[wait - 1].strip()
    assert longest["at"]["instruction"].startswith("s_waitcnt vmcnt(0)")
    assert "buffer_load_to_shared" in longest["awaited"]["source"]["text"]
    assert waited(after) - waited(before) > 0.5 * (after["estimated_us"] - before["estimated_us"]) > 0

    text = invoke(f"profile {two} {one} {RING}")
    assert re.search(rf"stalls that changed, in us:\n +[\d.]+ +[\d.]+ +\+[\d.]+  stages1.py:{wait} ", text), (
        text
    )
    assert re.search(rf"LDS bytes +{before['lds_bytes']:,} +{after['lds_bytes']:,} +-", text)


def test_a_hip_kernels_lines_are_named_too_and_stay_text(tmp_path):
    (ahead := tmp_path / "ahead.py").write_text(PIPELINED)
    (late := tmp_path / "late.py").write_text(PIPELINED.replace("AHEAD 1", "AHEAD 0"))
    before, after = (call["launches"][0] for call in profile(f"{ahead} {late} {SHAPE}"))
    longest = after["stalls"][0]
    assert longest["at"]["source"]["text"].startswith("total += value") and longest["times"] == 64
    assert longest["awaited"]["source"]["text"].startswith("next = in[64")
    assert longest["us"] > 5 * before["stalls"][0]["us"]
    text = invoke(f"profile {late} {SHAPE} --asm {tmp_path / 'late.s'}")
    assert "kernel.hip:10  total += value;  // \\x1b[2J" in text
    assert "\x1b" not in text + (tmp_path / "late.s").read_text()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("4096 3072 1536", fp4gemm.LinearProblem(4096, 3072, 1536)),
        ("4096 8192 1024", fp4gemm.LinearProblem(4096, 8192, 1024)),
        ("20 256 1024 --experts 8 --top-k 2", fp4gemm.MoeProblem(20, 256, 1024, 8, 2)),
    ],
    ids=["AMD's assembly", "many rounds", "moe"],
)
def test_the_parts_add_up_to_the_estimate_and_lie_under_the_roofline(arguments, problem):
    [call] = profile(arguments)
    assert call["estimated_us"] == pytest.approx(fp4gemm.estimate(problem).us)
    for launch in call["launches"]:
        parts = [*(stall["us"] for stall in launch["stalls"]), *launch["other_us"].values()]
        assert sum(parts) == pytest.approx(launch["estimated_us"]) and min(parts) > -1e-9
        assert 0 < launch["roofline"]["least_us"] < launch["estimated_us"]
    if problem.op == "linear":
        m, n, k = problem.m, problem.n, problem.k
        roofline = call["launches"][-1]["roofline"]
        assert roofline["flops"] == pytest.approx(2 * m * n * k, rel=0.01)
        assert roofline["hbm_bytes"] == pytest.approx((m + n) * k * 17 / 32 + 2 * m * n, rel=0.3)
        assert roofline["peak_tflop_per_s"] == pytest.approx(10066, rel=0.01)


def test_an_option_changes_the_launch_and_the_occupancy_says_what_limits_it():
    shape = "4096 4096 2048 --route two_pass --config block_m=128 --config block_n=128 --config block_k=256"
    few, many = (profile(f"{shape} --config lds_stages={stages}")[0]["launches"][-1] for stages in (2, 4))
    assert many["lds_bytes"] == 2 * few["lds_bytes"]
    assert many["occupancy"]["limited_by"] == "LDS"
    assert many["occupancy"]["workgroups_per_unit"] == fp4gemm.sim.LDS_LIMIT // many["lds_bytes"]


def test_the_assembly_and_the_timeline_hold_the_same_time(tmp_path):
    [call] = profile(f"16 2112 7168 --asm {tmp_path / 'a.s'} --timeline {tmp_path / 't.json'}")
    stalled_us = sum(stall["us"] for launch in call["launches"] for stall in launch["stalls"])
    listing = (tmp_path / "a.s").read_text().splitlines()
    stalls = [float(line[:10]) for line in listing if line[:10].strip() and not line.startswith(";")]
    assert sum(stalls) == pytest.approx(stalled_us, rel=0.01)
    assert any("v_mfma" in line for line in listing) and any(
        line.startswith("; k_loop.py:") for line in listing
    )

    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    launches, waves = ([e for e in events if e["ph"] == "X" and e["tid"] == thread] for thread in (1, 2))
    assert [event["name"] for event in launches] == ["fp4gemm_gemm", "fp4gemm_sum_splits"]
    assert sum(event["dur"] for event in launches) == pytest.approx(call["estimated_us"], abs=0.01)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-9 for a, b in pairwise(waves))
    assert sum(e["dur"] for e in waves if e["name"].startswith("wait")) == pytest.approx(stalled_us, rel=0.05)
    assert [event for event in events if event["ph"] == "C"][-1]["args"] == {"in flight": 0}


@pytest.mark.slow
def test_a_file_is_profiled_on_every_benchmark_shape(built):
    text = invoke(f"profile {built['gemm']}")
    assert text.count("\nestimate: ") == 6 and text.count("VGPRs") == 7 and "not a score" in text


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("16 2112", 1, "takes M N K, one file or two files"),
        ("16 2112 7168 --shape 1x32x32", 1, "--shape goes with a file"),
        ("{entry} --route direct", 1, "--route goes with M N K"),
        ("16 2112 7168 --config stages", 1, "such as lds_stages=2"),
        ("16 2112 7168 --config stage=2", 1, "stage"),
        ("16 2112 7168 --route torch", 1, "no kernels of its own"),
        ("{entry} --shape 16x256x512x8x2", 1, "is not a shape of amd-mxfp4-mm"),
        ("{entry} --asm {entry}", 1, "a file of their own"),
        ("{entry}.absent", 1, "No such file"),
        ("{entry}", 3, "it needs aiter.fused_moe"),
    ],
)
def test_bad_input_is_named(tmp_path, arguments, status, message):
    (entry := tmp_path / "entry.py").write_text("#!POPCORN leaderboard amd-mxfp4-mm\nimport aiter.fused_moe")
    assert message in invoke("profile " + arguments.format(entry=entry), status)
