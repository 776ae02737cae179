"""Ordinary Triton kernels against torch. Triton was written for the chip, so it checks the lane layouts."""

import pytest
import torch
import triton
import triton.language as tl

from fp4gemm import sim
from tests.support import exact_values

pytestmark = pytest.mark.sim


@triton.jit
def matmul(a, b, out, k, SIZE: tl.constexpr, STEP: tl.constexpr):
    side, depth = tl.arange(0, SIZE), tl.arange(0, STEP)
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, k, STEP):
        left = tl.load(a + side[:, None] * k + start + depth[None, :])
        right = tl.load(b + (start + depth[:, None]) * SIZE + side[None, :])
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + side[:, None] * SIZE + side[None, :], total)


@pytest.mark.parametrize(
    ("dtype", "tile", "step", "wanted"),
    [
        (torch.bfloat16, 16, 64, ["v_mfma_f32_16x16x32_bf16", "ds_read_b64_tr_b16"]),
        (torch.bfloat16, 32, 64, ["v_mfma_f32_32x32x16_bf16"]),
        (torch.float16, 16, 16, ["v_mfma_f32_16x16x16_f16"]),
        (torch.float16, 32, 64, ["v_mfma_f32_32x32x16_f16"]),
        (torch.float32, 16, 16, ["v_mfma_f32_16x16x4_f32"]),
    ],
)
def test_matrix_products(dtype, tile, step, wanted):
    a, b = torch.randint(-8, 8, (64, 192)).to(dtype), torch.randint(-8, 8, (192, 64)).to(dtype)
    out = torch.empty(64, 64)
    with sim.gfx950() as run:
        matmul[(1,)](a, b, out, 192, 64, step, matrix_instr_nonkdim=tile)
    assert torch.equal(out, a.float() @ b.float())
    assert all(run.instructions[mnemonic] for mnemonic in wanted)


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, out, k, A_FORMAT: tl.constexpr):
    side, pairs, blocks = tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, 4)
    rows = tl.program_id(0) * 64 + side
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 128):
        scale_columns = start // 32 + blocks[None, :]
        right = tl.load(b + side[None, :] * (k // 2) + start // 2 + pairs[:, None])
        right_scales = tl.load(b_scales + side[:, None] * (k // 32) + scale_columns)
        if A_FORMAT == "e2m1":
            left = tl.load(a + rows[:, None] * (k // 2) + start // 2 + pairs[None, :])
            left_scales = tl.load(a_scales + rows[:, None] * (k // 32) + scale_columns)
            total = tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1", total)
        else:
            left = tl.load(a + rows[:, None] * k + start + tl.arange(0, 128)[None, :])
            total = tl.dot_scaled(left, None, A_FORMAT, right, right_scales, "e2m1", total)
    tl.store(out + rows[:, None] * 64 + side[None, :], total)


def fp4_rows(rows, k, scale=127):
    data = torch.randint(256, (rows, k // 2), dtype=torch.uint8)
    return data, torch.randint(scale - 1, scale + 2, (rows, k // 32), dtype=torch.uint8)


@pytest.mark.parametrize(("tile", "shape"), [(16, "16x16x128"), (32, "32x32x64")])
def test_scaled_products_over_the_whole_range_of_scales(tile, shape):
    a, b, out = fp4_rows(128, 512, scale=1), fp4_rows(64, 512, scale=253), torch.empty(128, 64)
    a[1][5, 3] = 255
    with sim.gfx950() as run:
        scaled_matmul[(2,)](*a, *b, out, 512, "e2m1", matrix_instr_nonkdim=tile)
    torch.testing.assert_close(
        out.double(), exact_values(*a) @ exact_values(*b).T, rtol=0, atol=0, equal_nan=True
    )
    assert out.isnan().any(1).nonzero().tolist() == [[5]]
    assert run.instructions[f"v_mfma_scale_f32_{shape}_f8f6f4"] == 128 * 64 * 512 // (tile * 2048)
    assert (run.bytes_read(b[0]), run.distinct_bytes_read(b[0])) == (2 * b[0].nbytes, b[0].nbytes)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_fp4_weights_with_16_bit_activations(dtype, name):
    a, b, out = torch.randint(-8, 8, (64, 256)).to(dtype), fp4_rows(64, 256), torch.empty(64, 64)
    with sim.gfx950():
        scaled_matmul[(1,)](a, None, *b, out, 256, name)
    assert torch.equal(out.double(), a.double() @ exact_values(*b).T)


@triton.jit
def statistics(ids, sums, running, ordered, counts, n, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    row = tl.program_id(0)
    values = tl.load(ids + row * n + at, mask=at < n, other=0).to(tl.int32)
    tl.store(sums + row, tl.sum(values))
    tl.store(running + row * SIZE + at, tl.cumsum(values))
    tl.store(ordered + row * SIZE + at, tl.sort(values))
    tl.atomic_add(counts + tl.arange(0, 64), tl.histogram(values, 64, mask=at < n))


def test_reductions_scans_sorts_and_histograms():
    ids = torch.randint(64, (3, 200))
    sums, counts = torch.empty(3, dtype=torch.int32), torch.zeros(64, dtype=torch.int32)
    running, ordered = torch.empty(2, 3, 256, dtype=torch.int32)
    with sim.gfx950():
        statistics[(3,)](ids, sums, running, ordered, counts, 200, 256)
    padded = torch.nn.functional.pad(ids, (0, 56))
    assert torch.equal(sums, ids.sum(1))
    assert torch.equal(running, padded.cumsum(1))
    assert torch.equal(ordered, padded.sort().values)
    assert torch.equal(counts, ids.flatten().bincount(minlength=64))


@triton.jit
def take_tickets(ids, counters, tickets, weights, totals, n):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    chosen = tl.load(ids + at, mask=at < n)
    tl.store(tickets + at, tl.atomic_add(counters + chosen, 1, mask=at < n), mask=at < n)
    tl.atomic_add(totals + chosen, tl.load(weights + at, mask=at < n), mask=at < n)


def test_atomics_on_one_address_take_turns():
    ids, weights = torch.randint(5, (700,), dtype=torch.int32), torch.randint(9, (700,)).float()
    counters, tickets, totals = torch.zeros(5, dtype=torch.int32), torch.empty_like(ids), torch.zeros(5)
    with sim.gfx950():
        take_tickets[(3,)](ids, counters, tickets, weights, totals, 700)
    assert torch.equal(counters, ids.bincount())
    assert torch.equal(totals, ids.bincount(weights))
    for each in range(5):
        assert sorted(tickets[ids == each].tolist()) == list(range(counters[each]))


@triton.jit
def silu(x, out, alpha):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    gate = tl.load(x + at).to(tl.float32)
    tl.store(out + at, gate * (1 / (1 + tl.exp(-alpha * gate))))


def test_silu_of_every_bf16():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    out = torch.empty(x.shape)
    with sim.gfx950():
        silu[(128,)](x, out, 1.5)
    expected = x.float() * torch.sigmoid(1.5 * x.float())
    # Triton's exp rounds x * log2(e) to fp32, an error that grows to 2^-24 * 128 of the result.
    torch.testing.assert_close(out, expected, rtol=2**-17, atol=1e-36, equal_nan=True)


@triton.jit
def sum_rows(table, rows, starts, out, stride):
    """Programs loop different numbers of times, and each pass has barriers."""
    total = 0.0
    for at in range(tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)):
        total += tl.sum(tl.load(table + tl.load(rows + at) * stride + tl.arange(0, 512)).to(tl.float32))
    if tl.program_id(0) % 3 != 1:
        tl.store(out + tl.program_id(0), total)


def test_diverging_programs_reach_past_4_gib_in_place():
    table = torch.empty(5 * 2**10, 2**20, dtype=torch.uint8)  # only the pages touched are ever real
    lengths = torch.randint(4, (70,))
    rows = torch.randint(len(table), (int(lengths.sum()),))
    rows[-1] = len(table) - 1
    table[rows, :512] = torch.randint(256, (len(rows), 512), dtype=torch.uint8)
    starts, out = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), torch.full((70,), -1.0)
    with sim.gfx950() as run:
        sum_rows[(70,)](table, rows, starts, out, table.stride(0))
    expected = torch.stack([table[part, :512].sum() for part in rows.split(lengths.tolist())]).float()
    expected[1::3] = -1
    assert torch.equal(out, expected)
    assert run.bytes_read(table) == 512 * len(rows)
    assert run.distinct_bytes_read(table) == 512 * len(rows.unique())
