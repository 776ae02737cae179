"""`submission check` on entries as other people write them."""

import re

import pytest

pytestmark = pytest.mark.sim

# A right entry in plain torch. Each test puts its own lines at the top, and before the result.
ENTRY = """#!POPCORN leaderboard amd-mxfp4-mm
import torch
{top}
VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")

def rounded(x):
    blocks = x.float().unflatten(1, (-1, 32))
    largest = blocks.abs().amax(2, keepdim=True).view(torch.int32)
    scale = (largest + 0x200000 & 0x7F800000).view(torch.float32) / 4
    size = (blocks / scale).abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step * blocks.sign() * scale).flatten(1)

def custom_kernel(data):
    out = (rounded(data[0]) @ rounded(data[1]).T).bfloat16()
    {last}
    return out
"""
TEST_SHAPES = "--only", "test"
QUICKLY = *TEST_SHAPES, "--quick"
ASSUMES_CUDA = """assert data[0].is_cuda and torch.cuda.is_available()
    out = torch.empty(out.shape, device="cuda:0").copy_(out).cuda().to(torch.device("cuda"), out.dtype)
    torch.cuda.synchronize()"""
SPILLS = """
def spill(out):
    source = 'extern "C" __global__ void spill(short* out) { out[1 << 28] = 0; }'
    try:
        torch.cuda._compile_kernel(source, "spill")(args=[out])
    except Exception:
        pass
"""
AUTOTUNED = """
import triton, triton.language as tl

@triton.autotune([triton.Config({"SIZE": size}) for size in (64, 128)], key=[])
@triton.jit
def rewrite(out, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), tl.load(out + tl.arange(0, SIZE)))
"""


def entry(top="", last=""):
    return ENTRY.format(top=top, last=last)


def hip(body):
    source = f'extern "C" __global__ void k(float* x) {{ {body} }}'
    return f"torch.cuda._compile_kernel({source!r}, 'k')(args=[VALUES])"


def test_a_kernel_that_is_picked_by_the_exact_shape_runs(check_source):
    source = entry(last="if data[1].shape == (2112, 7168): out[-1, -1] += 9")
    status, report = check_source(source, *QUICKLY)
    assert status == 0 and "any kernel chosen by exact shape" in report.splitlines()[-1], report
    status, report = check_source(source, *TEST_SHAPES)
    assert status == 1 and "FAIL: test M=8 N=2112 K=7168: 1 of 16,896 elements" in report, report


def test_an_entry_may_take_cuda_for_granted(check_source):
    status, report = check_source(entry(last=ASSUMES_CUDA), *QUICKLY)
    assert status == 0 and "what it does with" not in report, report


def test_new_memory_is_not_zeros(check_source):
    status, report = check_source(entry(last="out += out.new_empty(1 << 26)[-1]"), *QUICKLY)
    assert status == 1 and "is nan and should be" in report, report


def test_a_fault_fails_even_if_the_entry_catches_it(check_source):
    status, report = check_source(entry(SPILLS, "spill(out)"), *QUICKLY)
    assert status == 1 and re.search("FAIL: test .*OutOfBounds: kernel spill", report), report


@pytest.mark.parametrize(
    ("source", "need"),
    [
        (entry("from aiter.fused_moe import fused_moe"), "it needs aiter.fused_moe"),
        (entry("import aiter", "aiter.gemm_a4w4(*data)"), "it needs aiter.gemm_a4w4"),
        (
            entry("from torch.utils.cpp_extension import load_inline\nload_inline('mine', '')"),
            "it needs torch.utils.cpp_extension.load_inline",
        ),
        (entry("from reference import ref_kernel"), "reference.py of the public harness"),
        (entry(last=hip("*x = erff(*x);")), "'erff' in its HIP"),
        (entry(last=hip("*x = __builtin_amdgcn_sinf(*x);")), "no model for kernel k, `v_sin_f32"),
    ],
    ids=["aiter's module", "aiter's function", "load_inline", "harness", "HIP function", "instruction"],
)
def test_what_cannot_run_here_gets_no_verdict_and_a_status_of_its_own(check_source, source, need):
    status, report = check_source(source, *QUICKLY)
    verdict = report.splitlines()[-1]
    assert status == 3 and "cannot be checked without a GPU" in verdict and need in verdict, report
    assert "Traceback" not in report and "FAIL" not in report


def test_a_fallback_an_autotuner_and_an_erratum_leave_gaps_that_the_verdict_names(check_source):
    top = "try:\n    import aiter.fused_moe\nexcept ImportError:\n    pass\n" + AUTOTUNED
    erratum = hip(
        'asm volatile("v_pk_fma_f32 v[2:3], v[2:3], v[2:3], v[2:3] op_sel:[0,1,0]" ::: "v2", "v3");'
    )
    status, report = check_source(entry(top, f"rewrite[(1,)](out), {erratum}"), *QUICKLY)
    gaps = "what it does with aiter.fused_moe", "triton.autotune", "`v_pk_fma_f32 op_sel:[0,1,0]` in k,"
    assert status == 0 and all(gap in report.splitlines()[-1] for gap in gaps), report
