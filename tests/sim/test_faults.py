"""The simulator can fail: each faulty kernel here has a sound twin that passes."""

import os
import struct

import pytest
import torch
import triton
import triton.language as tl

from fp4gemm import sim
from fp4gemm.sim.code_object import load_kernels
from tests.sim.hip_harness import Kernels
from tests.sim.test_aiter_kernels import junk, multiply, operand, symbol

pytestmark = pytest.mark.sim

S_NOP = struct.pack("<I", 0xBF800000)


def exchange(first_barrier, second_barrier):
    return f"""
        __shared__ u32 memory[128];
        auto box = (LOCAL volatile u32*)memory;
        box[THREAD] = x[THREAD]; {first_barrier}
        u32 got = box[127 - THREAD]; {second_barrier}
        box[THREAD] = got + 1; BARRIER();
        out[THREAD] = box[THREAD];"""


def assembly(code):
    return f"""
        __shared__ u32 box[128];
        u32 value = 0;
        asm volatile("{code}" : "+v"(value) : "v"(4 * THREAD), "s"(x), "s"((LOCAL u32*)box)
                     : "memory", "v20", "v31", "s20", "s21");
        out[THREAD] = value;"""


TWO_LOADS = "global_load_dword v20, %1, %2\\nglobal_load_dword %0, %1, %2\\n"
TO_LDS = "s_mov_b32 m0, %3\\nglobal_load_lds_dword %1, %2\\n"
FROM_LDS = "ds_read_b32 %0, %1\\ns_waitcnt vmcnt(0) lgkmcnt(0)"
# The first wave skips a second load, so a wait that leaves one in flight covers the other wave alone.
SKIPPED_BY_ONE = (
    "v_readfirstlane_b32 s20, %1\\ns_add_u32 m0, %3, s20\\nglobal_load_lds_dword %1, %2\\n"
    "s_cmp_eq_u32 s20, 0\\ns_cbranch_scc1 1f\\nglobal_load_dword v20, %1, %2\\n1:\\n"
)
SCALAR_LOADS = "s_load_dword s20, %2, 0\\ns_load_dword s21, %2, 4\\n"
MFMA = "v_mfma_f32_16x16x32_bf16 v[24:27], v[20:23], v[20:23], v[28:31]"
# (an instruction, one that depends on it) -> the wait states that clang puts between them.
HAZARDS = {
    ("v_mov_b32 v20, 0", MFMA): 2,
    (MFMA, "v_mov_b32 %0, v25"): 8,
    (MFMA, "v_mov_b32 v26, 0"): 8,
    (MFMA, "v_mov_b32 v28, 0"): 3,
    ("v_mov_b32 v20, 0", "v_mov_b32_dpp %0, v20 row_mirror"): 2,
    ("v_mov_b32 v20, 0", "v_readfirstlane_b32 s20, v20"): 1,
    ("v_exp_f32 v20, %1", "v_mov_b32 %0, v20"): 1,
    ("v_cvt_scalef32_pk_fp4_bf16 %0, %1, %1 op_sel:[0,0,1,0]", "v_cvt_scalef32_pk_fp4_bf16 %0, %1, %1"): 1,
}
KERNELS = Kernels(
    "const u32* x, u32* out",
    {
        **{
            (*pair, gap): assembly("\\n".join([pair[0], *["s_nop 0"] * gap, pair[1], "s_nop 7"]))
            for pair, needed in HAZARDS.items()
            for gap in (needed - 1, needed)
        },
        "both barriers": exchange("BARRIER();", "BARRIER();"),
        "read races write": exchange("", "BARRIER();"),
        "write races read": exchange("BARRIER();", ""),
        "writes agree": assembly("v_and_b32 v20, 0xfc, %1\\nds_write_b32 v20, v20"),
        "writes differ": assembly("v_and_b32 v20, 0xfc, %1\\nds_write_b32 v20, %1"),
        "neighbouring bytes": assembly(
            "v_lshrrev_b32 %0, 8, %1\\nv_and_b32 v20, 0xfc, %1\\nv_or_b32 v20, v20, %0\\nds_write_b8 v20, %0"
        ),
        "older load waited": assembly(
            TWO_LOADS + "s_waitcnt vmcnt(1)\\nv_not_b32 v20, v20\\ns_waitcnt vmcnt(0)"
        ),
        "newer load not waited": assembly(TWO_LOADS + "s_waitcnt vmcnt(1)"),
        "overwritten in flight": assembly(TWO_LOADS + "v_mov_b32 v20, 0\\ns_waitcnt vmcnt(0)"),
        "lds load waited": assembly(TO_LDS + "s_waitcnt vmcnt(0)\\n" + FROM_LDS),
        "lds load not waited": assembly(TO_LDS + FROM_LDS),
        "barrier is no wait": assembly(TO_LDS + "s_barrier\\n" + FROM_LDS),
        **{
            f"skipped load, vmcnt({left})": assembly(
                f"s_nop 1\\n{SKIPPED_BY_ONE}s_waitcnt vmcnt({left})\\n{FROM_LDS}"
            )
            for left in (0, 1)
        },
        "scalar loads waited": assembly(SCALAR_LOADS + "s_waitcnt lgkmcnt(0)\\nv_mov_b32 %0, s20"),
        "scalar loads unordered": assembly(SCALAR_LOADS + "s_waitcnt lgkmcnt(1)\\nv_mov_b32 %0, s20"),
        "last lds word": assembly("ds_write_b32 %1, %1 offset:256"),
        "past the lds": assembly("ds_write_b32 %1, %1 offset:260"),
        "before the tensor": assembly("global_load_dword %0, %1, %2 offset:-4\\ns_waitcnt vmcnt(0)"),
        "unknown instruction": assembly("v_sin_f32 %0, %1"),
        "unknown modifier": assembly("v_add_f32_e64 %0, %1, %1 div:2"),
        "unknown operand": assembly("v_mov_b32 %0, src_shared_base"),
        "trap": "if (x[THREAD] == 5) __builtin_trap();",
    },
    "#define LOCAL __attribute__((address_space(3)))\n",
)


def execute(name, threads=64):
    x, out = torch.arange(128, dtype=torch.int32), torch.zeros(128, dtype=torch.int32)
    KERNELS.launch(name, x, out, threads=threads)
    return out[:threads].tolist()


def test_a_removed_barrier():
    assert execute("both barriers", 128) == list(range(128, 0, -1))
    for name in ("read races write", "write races read"):
        with pytest.raises(sim.MissingBarrier, match=r"kernel kernel\d+: wave \d writes .*ds_write.*ds_read"):
            execute(name, 128)


def test_waves_may_write_the_same_bytes_only_with_the_same_values():
    execute("writes agree", 128)
    execute("neighbouring bytes", 128)
    with pytest.raises(sim.MissingBarrier):
        execute("writes differ", 128)


@pytest.mark.parametrize(
    ("sound", "faulty", "load"),
    [
        ("older load waited", "newer load not waited", "global_load_dword"),
        ("older load waited", "overwritten in flight", "global_load_dword"),
        ("lds load waited", "lds load not waited", "global_load_lds_dword"),
        ("lds load waited", "barrier is no wait", "global_load_lds_dword"),
        ("scalar loads waited", "scalar loads unordered", "s_load_dword"),
    ],
)
def test_a_removed_wait(sound, faulty, load):
    assert execute(sound) == ([0] * 64 if load == "s_load_dword" else list(range(64)))
    with pytest.raises(sim.MissingWait, match=f"kernel kernel.* at 0x.*`{load} "):
        execute(faulty)


def test_a_wait_that_is_too_lax_for_the_waves_that_skipped_a_load():
    assert execute("skipped load, vmcnt(0)", threads=128) == list(range(128))
    with pytest.raises(sim.MissingWait, match="still being loaded"):
        execute("skipped load, vmcnt(1)", threads=128)


@pytest.mark.parametrize("pair", HAZARDS, ids=" -> ".join)
def test_a_removed_wait_state(pair):
    execute((*pair, HAZARDS[pair]))
    with pytest.raises(sim.MissingWait, match=f"must come {HAZARDS[pair]} wait states"):
        execute((*pair, HAZARDS[pair] - 1))


@pytest.mark.parametrize("mnemonic", ["s_barrier", "s_waitcnt"])
def test_amds_kernel_fails_without(tmp_path, mnemonic):
    """Either way a wave reads LDS that a load is still filling."""
    original = next(sim.fetch_aiter_kernels(os.environ["FP4GEMM_AITER_KERNELS"]).glob("*_32x128.co"))
    code = bytearray(original.read_bytes())
    (kernel,) = load_kernels(bytes(code)).values()
    start = code.index(kernel.image[kernel.lines[0].address :][:64]) - kernel.lines[0].address
    for line in kernel.lines:
        if line.mnemonic == mnemonic and not line.arguments.startswith("lgkmcnt"):
            code[start + line.address : start + line.next_address] = S_NOP
    (tmp_path / original.name).write_bytes(code)
    with sim.gfx950(aiter=tmp_path), pytest.raises(sim.MissingWait, match=r"32x128.*still being loaded"):
        multiply(operand(32, 512), operand(128, 512), junk(32, 128), symbol((32, 128)))


@triton.jit
def copy(source, target):
    at = tl.arange(0, 256)
    tl.store(target + at, tl.load(source + at))


def test_a_short_tensor_fails_even_inside_a_larger_storage():
    whole, target = torch.randn(512), torch.zeros(512)
    with sim.gfx950():
        copy[(1,)](whole[:256], target[:256])
        with pytest.raises(
            sim.OutOfBounds, match=r"copy, `buffer_load.* argument source, which spans 1020 bytes"
        ):
            copy[(1,)](whole[:255], target)
        with pytest.raises(sim.OutOfBounds, match=r"write .* argument target"):
            copy[(1,)](whole, target[256:511])
    assert torch.equal(target, torch.cat([whole[:256], torch.zeros(256)]))


def test_lds_is_bounded():
    execute("last lds word")
    with pytest.raises(sim.OutOfBounds, match="LDS address 512"):
        execute("past the lds")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("before the tensor", sim.OutOfBounds, "offset -4 of argument 0"),
        ("unknown instruction", sim.UnsupportedInstruction, "kernel kernel.*v_sin_f32.*unknown instruction"),
        ("unknown modifier", sim.UnsupportedInstruction, "v_add_f32.*unknown modifier div"),
        ("unknown operand", sim.UnsupportedInstruction, "unknown operand src_shared_base"),
        ("trap", sim.SimulationError, "trapped"),
    ],
)
def test_other_faults_are_named(name, error, message):
    with pytest.raises(error, match=message):
        execute(name)
