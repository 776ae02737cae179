"""`python -m tests.aiter.ck_estimates`: CK's stages beside `two_stage`, on the MoE board's benchmark shapes.

aiter's sort and quantisers are stand-ins here, and have no estimate. So neither side counts its sort or its
input's quantiser, and CK's also leaves out the quantiser between its stages.
"""

import statistics

import fp4gemm
from fp4gemm import Choice, MXFP4Tensor
from fp4gemm.tools.leaderboard.boards import MOE_BOARD, shape_label
from fp4gemm.tools.leaderboard.inputs import blank_input
from scripts.rocm.ck_build import Stage
from scripts.rocm.ck_launcher import install_ck_stages
from tests.aiter import stand_in


def ck_stages_us(problem, choice):
    data = blank_input(problem)
    banks = map(MXFP4Tensor.from_aiter, data[5:7], data[7:9])
    with fp4gemm.sim.gfx950(execute=False, clock=True) as run:
        stand_in.install(stand_in.COMMITS[0])
        install_ck_stages(run)
        fp4gemm.moe(data[0], *banks, *data[9:11], rounding=problem.rounding, route=choice)
    return [kernel.us for kernel in run.estimate.kernels[-2:]]


def main():
    totals = []
    for problem in MOE_BOARD.benchmarks:
        config = fp4gemm.resolve(problem, "gfx950", route="aiter_ck").config
        stages = [Stage(name, config[name]) for name in ("stage1", "stage2")]
        if not all(stage.library.exists() for stage in stages):
            print(f"{shape_label(problem)}: {' and '.join(map(str, stages))} are not both built")
            continue
        theirs = ck_stages_us(problem, Choice("aiter_ck", config))
        ours = [each.us for each in fp4gemm.estimate(problem).kernels if not each.name.endswith("_quantize")]
        totals.append((sum(theirs), sum(ours)))
        sums = (f"{' + '.join(f'{us:.1f}' for us in side)} = {sum(side):.1f}" for side in (theirs, ours))
        print("{}: {}, {}: CK {}, two_stage {}".format(shape_label(problem), *stages, *sums), flush=True)
    if totals:
        means = map(statistics.geometric_mean, zip(*totals, strict=True))
        print(
            "estimated geomeans of {} shapes, in us: CK {:.1f}, two_stage {:.1f}".format(len(totals), *means)
        )


if __name__ == "__main__":
    main()
