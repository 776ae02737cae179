"""AMD's own ASM GEMMs were written for the real chip, so they check the simulator from outside."""

import os
import sys
import types
from pathlib import Path

import pytest
import torch

from fp4gemm import sim
from tests.support import exact_values

pytestmark = pytest.mark.sim

WIDEST = {32: 1024, 64: 1024, 96: 640, 128: 512, 160: 384, 192: 256, 224: 256, 256: 256}
TILES = [(rows, columns) for rows, widest in WIDEST.items() for columns in range(128, widest + 1, 128)]
# These never compare a column with N, so a partial tile spills into the next row.
WHOLE_TILES_ONLY = [(128, 512), (192, 256), (224, 256), (256, 256)]


def symbol(tile, variant="BpreShuffle"):
    name = f"f4gemm_bf16_per1x32Fp4_{variant}_{tile[0]}x{tile[1]}"
    return f"_ZN5aiter{len(name)}{name}E"


def operand(rows, k):
    """Codes and scales whose products sum exactly in fp32, so that the result has only one right value."""
    return (
        torch.randint(256, (rows, k // 2), dtype=torch.uint8),
        torch.randint(126, 129, (rows, k // 32), dtype=torch.uint8),
    )


def shuffled_data(data):
    return data.view(-1, 16, data.shape[1] // 16, 16).transpose(1, 2).reshape(data.shape)


def shuffled_scales(scales):
    padded = torch.nn.functional.pad(scales, (0, 0, 0, -len(scales) % 32), value=255)
    tiles = padded.view(-1, 2, 16, padded.shape[1] // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(padded.shape)


def multiply(a, b, out, name, **options):
    from aiter.ops.gemm_op_a4w4 import gemm_a4w4_asm

    weight = b[0] if "noBpreShuffle" in name else shuffled_data(b[0])
    return gemm_a4w4_asm(a[0], weight, shuffled_scales(a[1]), shuffled_scales(b[1]), out, name, **options)


def expected(a, b):
    return exact_values(*a) @ exact_values(*b).T


def junk(m, n):
    return torch.full((m, n), torch.nan, dtype=torch.bfloat16)


def test_the_folder_holds_exactly_the_kernels_tested_here():
    assert len(list(Path(os.environ["FP4GEMM_AITER_KERNELS"]).glob("*.co"))) == len(TILES) + 1 == 35


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_preshuffled_kernel_is_bit_exact(tile):
    m, n, k = tile[0] + 5, tile[1] + (tile[1] if tile in WHOLE_TILES_ONLY else 32), 768
    a, b = operand(m, k), operand(n, k)
    with sim.gfx950() as run:
        out = multiply(a, b, junk(m, n), symbol(tile))
    assert torch.equal(out, expected(a, b).bfloat16())
    assert run.launches[0].grid == (2, 2, 1)
    assert run.bytes_written(out) == run.bytes_written() == out.nbytes


def test_the_plain_kernel_takes_unshuffled_weights_and_alpha():
    a, b = operand(256, 512), operand(256, 512)
    with sim.gfx950():
        out = multiply(a, b, junk(256, 256), symbol((256, 256), "noBpreShuffle"), alpha=0.5)
    assert torch.equal(out, (0.5 * expected(a, b)).bfloat16())


@pytest.mark.parametrize("tile", [(256, 256), (128, 512)], ids=str)
def test_a_split_adds_bf16_partials_atomically(tile):
    a, b = operand(tile[0], 1024), operand(tile[1], 1024)
    with sim.gfx950() as run:
        out = multiply(a, b, junk(*tile), symbol(tile), log2_k_split=1)
    first, second = (
        expected(*[[part.chunk(2, 1)[half] for part in side] for side in (a, b)]) for half in (0, 1)
    )
    assert torch.equal(out, first.bfloat16() + second.bfloat16())
    assert run.instructions["buffer_atomic_pk_add_bf16"] > 0


def test_a_long_loop_is_counted():
    m, n, k = 32, 256, 4096
    a, b = operand(m, k), operand(n, k)
    with sim.gfx950() as run:
        out = multiply(a, b, junk(m, n), symbol((32, 128)), log2_k_split=2)
    assert torch.equal(out, expected(a, b).bfloat16())
    assert run.launches[0].grid == (2, 1, 1)
    assert run.instructions.mfma == m * n * k // (16 * 16 * 128)
    assert run.launches[0].resources.k_loop.mfma > 0


@pytest.mark.parametrize("name", ["", symbol((48, 128)), "../kernel"])
def test_an_unknown_kernel_is_refused(name):
    with sim.gfx950(), pytest.raises(RuntimeError, match="no kernel named"):
        multiply(operand(32, 256), operand(128, 256), junk(32, 128), name)


def test_an_empty_folder_says_how_to_fill_it(tmp_path):
    with sim.gfx950(aiter=tmp_path), pytest.raises(sim.MissingTool, match=r"python -m fp4gemm\.sim\.fetch"):
        multiply(operand(32, 256), operand(128, 256), junk(32, 128), symbol((32, 128)))


def test_an_installed_aiter_is_hidden_and_then_put_back(monkeypatch):
    installed = types.ModuleType("aiter")
    monkeypatch.setitem(sys.modules, "aiter", installed)
    with sim.gfx950():
        import aiter

        assert aiter is not installed
        assert aiter.dtypes.fp4x2 == torch.float4_e2m1fn_x2
    with sim.gfx950(aiter=False), pytest.raises(ImportError):
        import aiter
    assert {name: module for name, module in sys.modules.items() if name.startswith("aiter")} == {
        "aiter": installed
    }
