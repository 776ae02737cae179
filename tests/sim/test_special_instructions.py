"""Instructions with no C equivalent, as inline assembly, against their definitions in plain Python."""

import pytest
import torch

from tests.sim.hip_harness import Kernels
from tests.support import E2M1

pytestmark = pytest.mark.sim

ALL = "row_mask:0xf bank_mask:0xf"


def byte(word, position):
    return word >> 8 * position & 0xFF


def signed_byte(word, position):
    return (byte(word, position) ^ 0x80) - 0x80


# Assembly, where %0, %1 and %2 start as c, a and b -> lane i's result, given every lane's a, b and c.
LANE_CASES = {
    f"v_mov_b32_dpp %0, %1 quad_perm:[2,0,3,3] {ALL}": lambda i, a, b, c: a[i // 4 * 4 + (2, 0, 3, 3)[i % 4]],
    f"v_mov_b32_dpp %0, %1 row_shr:3 {ALL}": lambda i, a, b, c: a[i - 3] if i % 16 >= 3 else c[i],
    f"v_add_u32_dpp %0, %1, %2 row_shl:2 {ALL} bound_ctrl:1": lambda i, a, b, c: (
        b[i] + (a[i + 2] if i % 16 < 14 else 0)
    ),
    f"v_max_u32_dpp %0, %1, %2 row_ror:4 {ALL}": lambda i, a, b, c: max(a[i - i % 16 + (i - 4) % 16], b[i]),
    f"v_mov_b32_dpp %0, %1 row_mirror {ALL}": lambda i, a, b, c: a[i - i % 16 + 15 - i % 16],
    f"v_mov_b32_dpp %0, %1 row_half_mirror {ALL}": lambda i, a, b, c: a[i - i % 8 + 7 - i % 8],
    f"v_mov_b32_dpp %0, %1 wave_shr:1 {ALL}": lambda i, a, b, c: a[i - 1] if i else c[i],
    "v_mov_b32_dpp %0, %1 row_bcast:15 row_mask:0xa bank_mask:0xf": lambda i, a, b, c: (
        a[i - i % 16 - 1] if i // 16 in (1, 3) else c[i]
    ),
    "v_mov_b32_dpp %0, %1 row_bcast:31 row_mask:0xf bank_mask:0x6": lambda i, a, b, c: (
        a[31] if i >= 32 and 4 <= i % 16 < 12 else c[i]
    ),
    f"s_mov_b32 exec_lo, 0x7fff00\\nv_mov_b32_dpp %0, %1 row_shr:1 {ALL}\\ns_mov_b32 exec_lo, -1": (
        lambda i, a, b, c: a[i - 1] if i % 16 and (8 < i < 23 or i >= 32) else c[i]
    ),
    "v_permlane16_swap_b32 %0, %1": lambda i, a, b, c: a[i - 16] if i // 16 % 2 else c[i],
    "v_permlane32_swap_b32 %1, %0": lambda i, a, b, c: a[i + 32] if i < 32 else c[i],
    "v_swap_b32 %0, %2": lambda i, a, b, c: b[i],
    "ds_bpermute_b32 %0, %1, %2 offset:8": lambda i, a, b, c: b[(a[i] + 8) // 4 % 64],
    "ds_permute_b32 %0, %1, %2": lambda i, a, b, c: [0, *(b[j] for j in range(64) if a[j] // 4 % 64 == i)][
        -1
    ],
    "ds_swizzle_b32 %0, %1 offset:swizzle(SWAP,8)": lambda i, a, b, c: a[i ^ 8],
    "ds_swizzle_b32 %0, %1 offset:swizzle(BROADCAST,16,3)": lambda i, a, b, c: a[i - i % 16 + 3],
    "ds_swizzle_b32 %0, %1 offset:swizzle(QUAD_PERM,1,1,0,2)": lambda i, a, b, c: a[
        i & ~3 | (1, 1, 0, 2)[i % 4]
    ],
    "v_readlane_b32 vcc_lo, %1, 41\\nv_writelane_b32 %0, vcc_lo, 7": lambda i, a, b, c: (
        a[41] if i == 7 else c[i]
    ),
    "s_mov_b32 exec_lo, 0\\nv_readfirstlane_b32 vcc_lo, %1\\ns_mov_b32 exec_lo, -1\\nv_mov_b32 %0, vcc_lo": (
        lambda i, a, b, c: a[32]
    ),
    "v_mbcnt_lo_u32_b32 %0, %1, 0\\nv_mbcnt_hi_u32_b32 %0, %2, %0": lambda i, a, b, c: (
        (b[i] << 32 | a[i]) % 2**i
    ).bit_count(),
    "v_add_u32_sdwa %0, sext(%1), %2 dst_sel:DWORD src0_sel:BYTE_2 src1_sel:WORD_1": lambda i, a, b, c: (
        signed_byte(a[i], 2) + (b[i] >> 16)
    ),
    "v_xor_b32_sdwa %0, %1, %2 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_3": (
        lambda i, a, b, c: c[i] & ~0xFF00 | (byte(a[i], 3) ^ byte(b[i], 0)) << 8
    ),
    "v_sub_u16_sdwa %0, %1, %2 dst_sel:WORD_1 dst_unused:UNUSED_PAD": lambda i, a, b, c: a[i] - b[i] << 16,
    "v_add_u16 %0, %1, %2": lambda i, a, b, c: (a[i] + b[i]) % 2**16,
    "v_max3_u16 %0, %1, %2, 9 op_sel:[1,0,0,1]": lambda i, a, b, c: (
        max(a[i] >> 16, b[i] % 2**16, 9) << 16 | c[i] % 2**16
    ),
    "v_and_b32 %0, 0x0f0f0f0f, %0\\nv_perm_b32 %0, %1, %2, %0": lambda i, a, b, c: sum(
        [
            *(byte(a[i] << 32 | b[i], at) for at in range(8)),
            *(255 * (word >> bit & 1) for word in (b[i], a[i]) for bit in (15, 31)),
            *(0, 255, 255, 255),
        ][byte(c[i], at) % 16]
        << 8 * at
        for at in range(4)
    ),
}
CONVERSIONS = {
    "from f32": "v_cvt_scalef32_pk_fp4_f32 %0, %1, -%1, %2 op_sel:[0,0,1,0]",
    "from bf16": "v_cvt_scalef32_pk_fp4_bf16 %0, %1, %2 op_sel:[0,0,0,1]",
    "from f16": "v_cvt_scalef32_pk_fp4_f16 %0, %1, %2 op_sel:[0,0,1,1]",
    "to bf16": "v_cvt_scalef32_pk_bf16_fp4 %0, %1, %2 op_sel:[1,0,0]",
    "to f16": "v_cvt_scalef32_pk_f16_fp4 %0, %1, %2 op_sel:[0,1,0]",
    "to f32": "v_cvt_scalef32_pk_f32_fp4 v[20:21], %1, %2 op_sel:[1,1,0]\\nv_sub_f32 %0, v20, v21",
    "round to bf16": "v_cvt_pk_bf16_f32 %0, %1, %2",
    "exp2": "v_exp_f32 %0, %1",
}
KERNELS = Kernels(
    "const u32* x, const u32* y, u32* out",
    {
        name: f"""u32 at = GROUP * 64 + THREAD, a = x[at], b = y[at], c = out[at];
        asm volatile("s_nop 1\\n{code}\\ns_waitcnt lgkmcnt(0)"
                     : "+v"(c), "+v"(a), "+v"(b) : : "vcc", "v20", "v21");
        out[at] = c;"""
        for name, code in ({code: code for code in LANE_CASES} | CONVERSIONS).items()
    },
)


def execute(name, a, b, c=0):
    a = a.contiguous().view(torch.int32).flatten()
    out = torch.full_like(a, c) if isinstance(c, int) else c.clone()
    KERNELS.launch(name, a, b.contiguous().view(torch.int32), out, groups=len(a) // 64)
    return out


@pytest.mark.parametrize("code", LANE_CASES)
def test_lane_movement_and_register_fields(code):
    words = torch.randint(2**32, (3, 2, 64))
    out = execute(code, *words.int().flatten(1))
    expected = [
        LANE_CASES[code](lane, *words[:, wave].tolist()) % 2**32 for wave in (0, 1) for lane in range(64)
    ]
    assert torch.equal(out, torch.tensor(expected).int())


def nearest_code(values):
    """By distance, with the even codes listed first so that they win ties."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distances = (values.abs().clamp(max=6)[..., None] - E2M1[order]).abs()
    return order[distances.argmin(-1)] + 8 * values.signbit()


def scale_operand(exponents):
    """Only the exponent field counts, so fill the rest with noise."""
    return (exponents << 23 | torch.randint(2**23, exponents.shape)).int()


@pytest.mark.parametrize(("dtype", "position"), [(torch.bfloat16, 2), (torch.float16, 3)])
def test_every_16_bit_value_converts_to_the_nearest_fp4(dtype, position):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).nan_to_num(0).view(-1, 2)
    near = values[:, 0].double().abs().log2().clamp(-127, 127).long() + 127
    exponents = (near + torch.randint(-3, 4, near.shape)).clamp(0, 254)
    name = "from bf16" if dtype == torch.bfloat16 else "from f16"
    out = execute(name, values, scale_operand(exponents), 0x5A5A5A5A).view(torch.uint8).view(-1, 4)
    codes = nearest_code(values.double() / torch.exp2(exponents.double() - 127)[:, None])
    expected = torch.full_like(out, 0x5A)
    expected[:, position] = codes[:, 0] + 16 * codes[:, 1]
    assert torch.equal(out, expected)


def test_the_last_bit_of_a_float_breaks_an_fp4_tie():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7]).view(torch.int32)
    values = (ties[:, None] + torch.arange(-4, 4).int()).view(torch.float32).flatten()
    out = execute("from f32", values * 8, torch.full((64,), 8.0))
    codes = nearest_code(values.double())
    assert torch.equal(out, (codes + 16 * (codes + 8)) << 8)
    assert codes.view(8, 8)[:, 4].tolist() == [0, 2, 2, 4, 4, 6, 6, 7]


@pytest.mark.parametrize(
    ("name", "dtype", "position"),
    [("to bf16", torch.bfloat16, 1), ("to f16", torch.float16, 2), ("to f32", torch.float32, 3)],
)
def test_every_fp4_pair_converts_under_every_scale(name, dtype, position):
    pairs, exponents = torch.cartesian_prod(torch.arange(256), torch.arange(255)).T
    out = execute(name, (pairs << 8 * position).int(), scale_operand(exponents)).view(dtype)
    values = E2M1[torch.stack([pairs % 16, pairs // 16], 1)] * torch.exp2(exponents.double() - 127)[:, None]
    values = values.to(dtype)
    expected = values[:, 0] - values[:, 1] if dtype == torch.float32 else values.flatten()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_floats_round_to_bf16_as_in_torch():
    bits = torch.randint(2**32, (4096, 2))
    bits[::2] = bits[::2] & ~0xFFFF | 0x8000  # ties
    values = bits.int().view(torch.float32)
    out = execute("round to bf16", values[:, 0], values[:, 1]).view(torch.bfloat16)
    torch.testing.assert_close(out, values.bfloat16().flatten(), rtol=0, atol=0, equal_nan=True)


def test_exp2_flushes_subnormal_results():
    powers = torch.arange(-160.0, 160.0)
    expected = torch.where(powers < -126, 0, torch.exp2(powers))
    assert torch.equal(execute("exp2", powers, powers).view(torch.float32), expected)
