"""Buffers, LDS, scratch and constant tables."""

import pytest
import torch

from fp4gemm import sim
from tests.sim.hip_harness import Kernels

pytestmark = pytest.mark.sim

KERNELS = Kernels(
    "u32* x, u32* out, u32 n",
    {
        "buffer": """
            auto from = __builtin_amdgcn_make_buffer_rsrc(x, 0, n, 0x20000);
            auto to = __builtin_amdgcn_make_buffer_rsrc(out, 0, n + 32, 0x20000);
            auto words = __builtin_amdgcn_raw_buffer_load_b128(from, 16 * THREAD, 0, 0);
            __builtin_amdgcn_raw_buffer_store_b128(words, to, 16 * THREAD, 0, 0);""",
        "scalar offset": """
            auto from = __builtin_amdgcn_make_buffer_rsrc(x, 0, 256, 0x20000);
            u32 own = THREAD < 32 ? 4 * THREAD : 256;
            out[THREAD] = __builtin_amdgcn_raw_buffer_load_b32(from, own, n, 0);""",
        "narrow": "out[THREAD] = ((i8*)x)[THREAD] + ((i16*)x)[THREAD] + ((u8*)x)[THREAD + 1];",
        "histogram": """
            __shared__ u32 bins[8];
            if (THREAD < 8) bins[THREAD] = 0;
            BARRIER();
            out[THREAD] = __atomic_fetch_add(&bins[x[THREAD]], 1, __ATOMIC_RELAXED);""",
        "scratch": """
            u32 own[300];
            for (u32 i = 0; i < n; i++) own[i] = THREAD * i;
            out[THREAD] = own[x[THREAD]];""",
        "table": "out[THREAD] = PRIMES[x[THREAD]];",
        "transposed": """
            __shared__ u32 tile[128];
            tile[THREAD] = x[THREAD], tile[THREAD + 64] = x[THREAD + 64];
            BARRIER();
            auto at = (__attribute__((address_space(3))) i32x2*)tile + THREAD;
            ((i32x2*)out)[THREAD] = n == 8 ? __builtin_amdgcn_ds_read_tr8_b64_v2i32(at)
                                           : __builtin_amdgcn_ds_read_tr4_b64_v2i32(at);""",
    },
    """typedef int i32x2 __attribute__((ext_vector_type(2)));
    static __constant__ const u32 PRIMES[8] = {2, 3, 5, 7, 11, 13, 17, 19};""",
)


def words(high, count):
    return torch.randint(high, (count,)).int()


def test_a_buffer_masks_dword_by_dword():
    x, out = words(2**31, 25), torch.full((256,), -1, dtype=torch.int32)
    run = KERNELS.launch("buffer", x, out, x.nbytes)
    assert out.tolist() == x.tolist() + [0] * 8 + [-1] * 223
    assert (run.bytes_read(x), run.bytes_written(out), run.bytes_read(out)) == (100, 132, 0)


def test_an_access_that_only_its_scalar_offset_puts_out_of_range_is_an_error():
    x, out = words(2**31, 128), words(1, 64)
    KERNELS.launch("scalar offset", x, out, 128)
    assert out.tolist() == x[32:64].tolist() + [0] * 32
    with pytest.raises(sim.OutOfBounds, match=r"buffer_load.*only the scalar offset"):
        KERNELS.launch("scalar offset", x, out, 132)


def test_narrow_loads_extend_by_their_sign():
    x, out = words(2**32, 32), words(1, 64)
    run = KERNELS.launch("narrow", x, out, 0)
    assert torch.equal(out, x.view(torch.int8)[:64].int() + x.view(torch.int16) + x.view(torch.uint8)[1:65])
    assert run.bytes_read(x) == 64 * 4


@pytest.mark.parametrize(("loaded", "distinct"), [(0, 0), (4, 128), (128, 128), (132, 256), (260, 300)])
def test_distinct_bytes_are_whole_cache_lines_inside_the_tensor(loaded, distinct):
    x, out = words(2**31, 75), words(1, 256)
    run = KERNELS.launch("buffer", x, out, loaded)
    assert (run.distinct_bytes_read(x), run.distinct_bytes_read(out)) == (distinct, 0)


def test_lds_atomics_from_several_waves_are_no_race():
    x, out = words(8, 256), words(1, 256)
    KERNELS.launch("histogram", x, out, 0, threads=256)
    for each in range(8):
        assert sorted(out[x == each].tolist()) == list(range((x == each).sum()))


def test_scratch_is_private_to_a_lane_and_bounded():
    x, out = words(300, 100), words(1, 100)
    run = KERNELS.launch("scratch", x, out, 300, threads=100)
    assert torch.equal(out, torch.arange(100) * x)
    assert run.launches[0].resources.scratch_bytes >= 1200
    with pytest.raises(sim.OutOfBounds, match="scratch"):
        KERNELS.launch("scratch", x + 400, out, 300)


def test_constant_tables_come_from_the_code_object():
    x, out = words(8, 64), words(1, 64)
    KERNELS.launch("table", x, out, 0)
    assert torch.equal(out, torch.tensor([2, 3, 5, 7, 11, 13, 17, 19])[x])


@pytest.mark.parametrize("bits", [4, 8])
def test_transposed_reads(bits):
    def elements(tensor):
        data = tensor.view(torch.uint8)
        return data if bits == 8 else torch.stack([data & 15, data >> 4], -1)

    x, out = words(2**32, 128), words(1, 128)
    KERNELS.launch("transposed", x, out, bits)
    assert torch.equal(elements(out).view(4, 16, -1), elements(x).view(4, -1, 16).mT)
