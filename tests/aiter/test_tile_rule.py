"""`hip_asm`'s tile rule beside the tiles that aiter's tuner chose."""

import subprocess

import pytest

from fp4gemm import LinearProblem
from fp4gemm.backends.gfx950.aiter.asm_gemm import ASM_COSTS
from fp4gemm.backends.gfx950.aiter.bridge import asm_kernel_name
from fp4gemm.backends.registry import named_target
from fp4gemm.routing.router import decide
from scripts import asm_tile_rule as tile_rule


@pytest.fixture(scope="module")
def winners():
    return tile_rule.published_winners()


def test_no_other_constants_fit_the_development_families_better(winners):
    hits = tile_rule.hits_by_costs(winners[0])
    assert hits[ASM_COSTS] == max(hits.values()) > min(hits.values())


def test_the_rule_names_aiters_tile_for_four_shapes_in_five(winners):
    development, sealed = winners
    assert not {(p.n, p.k) for p in development} & {(p.n, p.k) for p in sealed}
    both = {**development, **sealed}
    assert len(both) > 500 and tile_rule.count_hits(both) > 0.81 * len(both)


def test_the_tile_that_is_scored_is_the_one_that_the_router_takes(winners):
    routed = {p: decide(p, named_target("gfx950"), (), "hip_asm").config["tile"] for p in winners[0]}
    assert tile_rule.count_hits(routed) == len(routed)


def test_twins_share_m_and_n_and_have_a_near_k():
    tiles = {(128, 1024): "32x128", (128, 2048): "32x128", (128, 4096): "64x128", (256, 2048): "64x128"}
    winners = {LinearProblem(m, 4096, k): tile for (m, k), tile in tiles.items()}
    assert tile_rule.twins_agree(winners) == [True, False]


def test_a_clone_adds_only_new_families_that_take_hip_asm(tmp_path, monkeypatch, capsys):
    rows = [
        (4096, 8192, 8448, asm_kernel_name("256x256")),  # a hit
        (128, 8448, 2304, asm_kernel_name("32x1024")),  # a miss
        (8192, 8448, 8448, "a4w4_blockscale_256x128x128x128"),  # not ASM
        (16, 8448, 2304, asm_kernel_name("32x128")),  # takes direct
        (4000, 4096, 8192, asm_kernel_name("256x256")),  # a family that we have
    ]
    table = tmp_path / "aiter" / "configs" / "a4w4_blockscale_tuned_gemm.csv"
    table.parent.mkdir(parents=True)
    table.write_text("M,N,K,kernelName\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    for command in "init -q", "add .", "write-tree":
        tree = subprocess.check_output(["git", "-C", tmp_path, *command.split()], text=True).strip()
    monkeypatch.setattr(tile_rule, "TIMED_COMMIT", tree)
    monkeypatch.setattr(tile_rule, "_TRIED", [ASM_COSTS])
    tile_rule.report(tmp_path)
    [line] = (line for line in capsys.readouterr().out.splitlines() if line.startswith("outside"))
    assert "2 families  best 1: 1 of 2 (50.0%)" in line
