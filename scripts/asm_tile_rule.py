"""Fits the constants of `hip_asm`'s tile rule, and scores it against the tiles that aiter's tuner chose.

python -m scripts.asm_tile_rule [--aiter CLONE]
"""

import csv
import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fp4gemm.backends.gfx950.aiter.asm_gemm import ASM_COSTS, HIP_ASM, AsmCosts, ranked_asm_tiles
from fp4gemm.backends.gfx950.routes import GFX950
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import rule_size
from fp4gemm.problem import LinearProblem
from fp4gemm.tools.estimate.calls import ARCH
from scripts.clock.aiter_source import TIMED_COMMIT, extracted
from scripts.clock.published import SEALED_FOLD, family_folds, read_timings

Winners = Mapping[LinearProblem, str]  # the tuned tile of each shape

_TARGET = named_target(ARCH)
_FEW_ROWS = 64  # a fixed bound, so that a refit of the routes' cost model changes no score
_TRIED = [AsmCosts(*pair) for pair in itertools.product((1, 1.25, 1.5), (1, 1.05, 1.1, 1.2))]


def report(
    aiter: Annotated[
        Path | None, typer.Option(help="A clone of ROCm/aiter, to score the families that only it has.")
    ] = None,
) -> None:
    """Print how often the rule names aiter's tile, for the shapes of over 64 rows."""
    development, sealed = published_winners()
    groups = {"development": development, "sealed": sealed}
    if aiter:
        outside = _outside_winners(aiter)
        groups |= {"outside": outside, "sealed and outside": {**sealed, **outside}}
    for costs, hits in hits_by_costs(development).items():
        print(
            f"{costs}: {hits} of {len(development)} development shapes" + " (in use)" * (costs == ASM_COSTS)
        )
    for label, winners in groups.items():
        shares = "  ".join(
            f"best {best}: {_share(count_hits(winners, best), len(winners))}" for best in (1, 2, 8)
        )
        print(f"{label:19}{len({(p.n, p.k) for p in winners}):3} families  {shares}")
    agreeing = twins_agree({**development, **sealed})
    print(f"aiter's tile is the same for {_share(sum(agreeing), len(agreeing))} pairs of twin shapes")


def published_winners() -> tuple[Winners, Winners]:
    """Those of the development families, and those of the sealed ones."""
    winners = _with_many_rows(read_timings("asm_gemm.csv"))
    folds = family_folds()
    sealed = {
        problem: tile for problem, tile in winners.items() if folds[problem.n, problem.k] == SEALED_FOLD
    }
    return {problem: tile for problem, tile in winners.items() if problem not in sealed}, sealed


def count_hits(winners: Winners, best: int = 1, costs: AsmCosts = ASM_COSTS) -> int:
    """The shapes whose tuned tile is among the rule's best few."""
    return sum(
        {"tile": tile} in ranked_asm_tiles(replace(problem, m=rule_size(problem.m)), _TARGET, costs)[:best]
        for problem, tile in winners.items()
    )


def hits_by_costs(winners: Winners) -> dict[AsmCosts, int]:
    return {costs: count_hits(winners, costs=costs) for costs in _TRIED}


def twins_agree(winners: Winners) -> list[bool]:
    """Twins have one M and N, and so the same grids, and K within a factor of two."""
    return [
        winners[one] == winners[other]
        for one, other in itertools.permutations(winners, 2)
        if (one.m, one.n) == (other.m, other.n) and one.k < other.k <= 2 * one.k
    ]


def _outside_winners(clone: Path) -> Winners:
    """The ASM winners of the (N, K) families that aiter has tuned and `asm_gemm.csv` lacks."""
    known, rows = family_folds(), []
    with extracted(clone, TIMED_COMMIT, "aiter/configs") as root:
        for table in sorted(root.rglob("*a4w4_blockscale_tuned_gemm.csv")):
            for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines()):
                kernel = re.search(r"_BpreShuffle_(\d+x\d+)", row["kernelName"])
                if kernel and (int(row["N"]), int(row["K"])) not in known:
                    rows.append({"m": row["M"], "n": row["N"], "k": row["K"], "tile": kernel[1]})
    return _with_many_rows(rows)


def _with_many_rows(rows: list[dict[str, str]]) -> Winners:
    winners = {
        LinearProblem(int(row["m"]), int(row["n"]), int(row["k"]), layout=GFX950.layout.name): row["tile"]
        for row in rows
    }
    return {p: tile for p, tile in winners.items() if p.m > _FEW_ROWS and not HIP_ASM.declines(p, _TARGET)}


def _share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})"


if __name__ == "__main__":
    typer.run(report)
