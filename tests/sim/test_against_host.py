"""One C expression, compiled by clang for gfx950 and for this CPU, must give the same bits on both.

So LLVM's knowledge of each instruction is the oracle. Inputs that vary by lane compile to vector
instructions, and inputs that vary only by workgroup to scalar ones.
"""

import ctypes
import itertools

import pytest
import torch

from fp4gemm.sim.toolchain import find_tool, run_tool
from tests.sim.hip_harness import PRELUDE, Kernels

pytestmark = pytest.mark.sim

HELPERS = """
typedef u16 u16x2 __attribute__((ext_vector_type(2)));
typedef i16 i16x2 __attribute__((ext_vector_type(2)));
typedef u8 u8x4 __attribute__((ext_vector_type(4)));
typedef float f32x2 __attribute__((ext_vector_type(2)));
#define AS __builtin_bit_cast
#define MIN __builtin_elementwise_min
#define MAX __builtin_elementwise_max
#define F(x) AS(float, (u32)(x))
#define H(x) AS(_Float16, (u16)(x))
#define BITS(x) ({ float f = (x); f != f ? 1u : AS(u32, f); })
#define HALF_BITS(x) ({ _Float16 h = (x); h != h ? 1u : AS(u16, h); })
#define WIDE(high, low) ((u64)(high) << 32 | (low))
#define FOLD(x) ({ u64 w = (x); (u32)w ^ (u32)(w >> 32) * 3; })
"""

# Expression -> a vector and a scalar instruction that it must execute (None: it has no scalar form).
INTEGERS = {
    "a + b + c": ("v_add3_u32", "s_add_i32"),
    "(a - b) * ~c": ("v_sub_u32", "s_sub_i32"),
    "a * b": ("v_mul_lo_u32", "s_mul_i32"),
    "(u64)a * b >> 32": ("v_mul_hi_u32", "s_mul_hi_u32"),
    "(i64)(i32)a * (i32)b >> 32": ("v_mul_hi_i32", "s_mul_hi_i32"),
    "(a >> 8) * (b >> 8) + c": ("v_mad_u32_u24", "s_lshr_b32"),
    "((i32)a >> 8) * ((i32)b >> 9) + c": ("v_mad_i32_i24", "s_ashr_i32"),
    "a / (b | 1) + c % (a | 2)": ("v_rcp_iflag_f32", "s_cselect_b32"),
    "(i32)(a | 1) / (i32)(b | 2)": ("v_cvt_u32_f32", "s_mul_hi_u32"),
    "(a << (b & 31)) + ((i32)c >> (a & 31))": ("v_ashrrev_i32", "s_lshl_b32"),
    "(a >> 5 & 1023) + ((i32)(b << 7) >> 20)": ("v_bfe_i32", "s_bfe_i32"),
    "(a & ~b) + (b | ~c)": ("v_bitop3_b32", "s_andn2_b32"),
    "(a ^ b) & (b | c)": ("v_bitop3_b32", "s_xor_b32"),
    "a << 7 | b >> 25": ("v_alignbit_b32", "s_lshr_b64"),
    "MIN(MIN(a, b), c) ^ MAX((i32)a, (i32)c)": ("v_min3_u32", "s_max_i32"),
    "MIN(MAX((i32)a, -5), 60)": ("v_med3_i32", "s_load_dword"),
    "__builtin_elementwise_sub_sat(a, b) ^ __builtin_elementwise_add_sat(a, c)": (
        "v_sub_u32",
        "s_load_dword",
    ),
    "__builtin_popcount(a) + __builtin_bitreverse32(b)": ("v_bcnt_u32_b32", "s_brev_b32"),
    "__builtin_clz(a | 1) + 64 * __builtin_ctz(b | 1 << 31)": ("v_ffbh_u32", "s_ff1_i32_b32"),
    "(a < b) + 2 * ((i32)b >= (i32)c) + 4 * (a == c)": ("v_cmp_lt_u32", "s_cmp_lt_u32"),
    "({ u32 p = b + 30000, q = c * 1234; (i32)a > -20000 ? p : q; })": ("v_cndmask_b32", "s_cmpk_gt_i32"),
    "(i8)(a * b) + (i16)(b + c)": ("v_add_u32", "s_sext_i32_i8"),
    "FOLD(WIDE(a, b) + WIDE(c, a))": ("v_lshl_add_u64", "s_addc_u32"),
    "FOLD(WIDE(a, b) - WIDE(c, a))": ("v_subb_co_u32", "s_subb_u32"),
    "FOLD(WIDE(a, b) * WIDE(b, c))": ("v_mad_u64_u32", "s_mul_hi_u32"),
    "FOLD((i64)(i32)a * (i32)b + WIDE(c, a))": ("v_mad_i64_i32", "s_add_u32"),
    "FOLD(WIDE(a, b) / (WIDE(c & 3, a) | 1))": ("v_addc_co_u32", "s_cbranch_scc0"),
    "FOLD((WIDE(a, b) << (c & 63)) + ((i64)WIDE(b, c) >> (a & 63)))": ("v_ashrrev_i64", "s_ashr_i64"),
    "((i64)WIDE(a, b) < (i64)WIDE(c, a)) + 2 * (WIDE(a, b) == WIDE(b, c))": ("v_cmp_lt_i64", "s_cmp_eq_u64"),
    "__builtin_bswap32(a) ^ (b & 0xFF00FF | c << 24)": ("v_perm_b32", None),
    "(u16)(MAX((u16)a, (u16)b) >> (c & 15))": ("v_max_u16", None),
    "(u16)((u16)a * (u16)b) / 7": ("v_sub_u16", None),
    "AS(u32, MAX(AS(u16x2, a), AS(u16x2, b).yx) - AS(u16x2, c))": ("v_pk_max_u16", None),
    "AS(u32, (AS(i16x2, a) >> 3) * AS(i16x2, b) + (i16x2)(-7))": ("v_pk_ashrrev_i16", None),
    "AS(u32, AS(u8x4, a) + AS(u8x4, b).wzyx)": ("v_add_u16", None),
    "({ u32 s = 0; for (u32 i = 0; i < (a & 15); i++) s = s * b + (i & 1 ? c : i); s; })": (
        "s_cbranch_execnz",
        "s_cbranch_scc1",
    ),
}
FLOATS = {
    "BITS(F(a) * F(b) - __builtin_fabsf(F(c)))": "v_sub_f32",
    "BITS(__builtin_fmaf(F(a), -F(b), F(c)))": "v_fma_f32",
    "BITS(F(a) / F(b))": "v_div_fmas_f32",
    "BITS(1 / F(a))": "v_div_fixup_f32",
    "BITS(__builtin_sqrtf(F(a)))": "v_sqrt_f32",
    "BITS(__builtin_fmaxf(F(a & ~(1 << 30)), 0.25f))": "v_max_f32",
    "BITS(__builtin_elementwise_maximum(F(a), F(b)))": "v_maximum3_f32",
    "BITS(__builtin_floorf(F(a)) + __builtin_rintf(F(b)))": "v_rndne_f32",
    "BITS(__builtin_ldexpf(F(a), (i8)b))": "v_ldexp_f32",
    "BITS((float)a + (float)(i32)b + (float)(u8)(c >> 8))": "v_cvt_f32_ubyte1",
    "__builtin_fabsf(F(a)) < 1e9f ? (i32)F(a) : 7": "v_cvt_i32_f32",
    "(F(a) < F(b)) + 2 * !(F(b) >= F(c)) + 4 * (F(a) != F(c))": "v_cmp_nge_f32",
    "__builtin_isnormal(F(a)) + 2 * __builtin_isfpclass(F(b), 0x92)": "v_cmp_class_f32",
    "({ auto p = f32x2{F(a), F(b)} * f32x2{F(b), F(c)} - F(a); BITS(p.x) - BITS(p.y); })": "v_pk_mul_f32",
    "HALF_BITS((_Float16)F(a))": "v_cvt_f16_f32",
    "BITS((float)H(a >> 16))": "v_cvt_f32_f16",
    "HALF_BITS(H(a) * H(b >> 16))": "v_mul_f16",
    "BITS(__builtin_fmaf(H(a), H(b >> 16), F(c)))": "v_fma_mix_f32",
    "BITS((float)AS(double, WIDE(a, b)))": "v_cvt_f32_f64",
}
EXPRESSIONS = [*INTEGERS, *FLOATS]
CASES = [(expression, "lane", wanted) for expression, (wanted, _) in INTEGERS.items()]
CASES += [(expression, "group", wanted) for expression, (_, wanted) in INTEGERS.items() if wanted]
CASES += [(expression, "lane", wanted) for expression, wanted in FLOATS.items()]

PARAMETERS = "const u32* __restrict x, const u32* __restrict y, const u32* __restrict z, u32* __restrict out"
INDEX = {"lane": "GROUP * 64 + THREAD", "group": "GROUP"}
EDGES = [0, 1, 2, 31, 0x7FFF, 0x8000, 0x7FFFFF, 0x800000, 0x3F800000, 0x3F808000, 0x7F7FFFFF, 0x7F800000]
EDGES += [0x7FC00000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
COUNT = 2 * len(EDGES) ** 3


def body(expression):
    return f"u32 a = x[at], b = y[at], c = z[at]; out[at] = {expression};"


KERNELS = Kernels(
    PARAMETERS,
    {(expression, unit): f"u32 at = {INDEX[unit]}; {body(expression)}" for expression, unit, _ in CASES},
    HELPERS,
)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    functions = (
        f'extern "C" void host{number}({PARAMETERS}, u32 n)'
        f"{{ for (u32 at = 0; at < n; at++) {{ {body(each)} }} }}\n"
        for number, each in enumerate(EXPRESSIONS)
    )
    (folder / "host.cpp").write_text(PRELUDE + HELPERS + "".join(functions))
    options = ["-w", "-O0", "-ffp-contract=off", "-fPIC", "-shared", "-lm"]
    run_tool(find_tool("clang"), folder / "host.cpp", *options, "-o", folder / "host.so")
    return ctypes.CDLL(str(folder / "host.so"))


@pytest.fixture(scope="module")
def inputs():
    """Every triple of edge values, and as many random ones, mixed."""
    generator = torch.Generator().manual_seed(0)
    edges = torch.tensor(list(itertools.product(EDGES, repeat=3)))
    triples = torch.cat([edges, torch.randint(2**32, edges.shape, generator=generator)])
    return list(triples[torch.randperm(COUNT, generator=generator)].T.int().contiguous())


@pytest.mark.parametrize(("expression", "unit", "wanted"), CASES)
def test_the_same_bits_as_the_host(host, inputs, expression, unit, wanted):
    count = COUNT if unit == "lane" else COUNT // 8
    out, expected = torch.zeros(2, count, dtype=torch.int32)
    run = KERNELS.launch((expression, unit), *inputs, out, groups=count // 64 if unit == "lane" else count)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*inputs, expected)]
    getattr(host, f"host{EXPRESSIONS.index(expression)}")(*pointers, count)
    assert torch.equal(out, expected)
    assert wanted in run.instructions
