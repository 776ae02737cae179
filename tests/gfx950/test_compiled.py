"""What the kernels compile to. Nothing here is executed."""

import re
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem, Rounding, SiTU, SwiGLU
from fp4gemm.routing.table.checks import describe_sizes, route_of, row_problems
from fp4gemm.routing.table.files import shipped_rows
from fp4gemm.sim import LDS_LIMIT
from fp4gemm.tools.leaderboard.standalone import without_amd
from tests.gfx950.calls import compiled_launches, launch_on_blanks, only_compiling, random_weight

SCALED_MFMA, TO_FP4, FROM_FP4 = (
    "v_mfma_scale_f32_16x16x128",
    "v_cvt_scalef32_pk_fp4",
    "v_cvt_scalef32_pk_bf16_fp4",
)
MOE_ROUNDING = Rounding(ties="away")
# For each launch of a route: whether it multiplies, and whether it quantises.
ROLES = {
    "direct": [(True, True)],
    "split_k": [(True, True), (False, False)],
    "two_pass": [(False, True), (True, False)],
    "hip_asm": [(False, True), (True, False)],
    "per_token": [(True, True), (True, False)],
    "two_stage": [(False, True), (True, True), (True, False), (False, False)],
}
ROWS = [row for row in shipped_rows() if row.arch == "gfx950" and row.route in ROLES]
GPT_OSS = MoeProblem(
    512,
    2880,
    2880,
    32,
    4,
    layout="aiter",
    activation=SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0),
    topk_weights=torch.bfloat16,
    topk_ids=torch.int64,
    gate_up_bias=torch.bfloat16,
    down_bias=torch.float32,
    expert_map=torch.int32,
)


def check_launches(launches, route, precision):
    roles = ROLES[route][launches[0].name == "fp4gemm_moe_sort_gate_up" :]
    roles = roles[:-1] if launches[-1].name == "fp4gemm_moe_down_combine" else roles
    for launch, (multiplies, quantises) in zip(launches, roles, strict=True):
        resources, code = launch.resources, launch.resources.instructions
        assert (resources.spills, resources.scratch_bytes) == (0, 0), launch.name
        assert resources.lds_bytes <= LDS_LIMIT, launch.name
        assert bool(code.mfma) == multiplies, launch.name
        assert code.starting_with(SCALED_MFMA) == (0 if precision == "a16w4" else code.mfma), launch.name
        assert bool(code.starting_with(TO_FP4)) == (quantises and precision == "a4w4"), launch.name
        assert bool(code["v_cvt_scalef32_pk_fp8_f32"]) == (quantises and precision == "a8w4"), launch.name
        assert bool(code[FROM_FP4]) == (multiplies and precision == "a16w4"), launch.name


@pytest.mark.newest_triton
@pytest.mark.parametrize("row", ROWS, ids=[f"{row.route} {describe_sizes(row.sizes)}" for row in ROWS])
def test_a_row_fits_and_uses_the_fp4_instructions(row):
    problem = row_problems(row)[-1]
    if row.op == "moe":
        problem = replace(problem, rounding=MOE_ROUNDING)
    choice = fp4gemm.resolve(problem, "gfx950")
    if row.arch == "gfx950" and not route_of(row).needs:
        launches = compiled_launches(problem, choice)
    else:
        with fp4gemm.sim.gfx950(execute=False) as run:
            fp4gemm.linear(torch.empty(problem.m, problem.k).bfloat16(), random_weight(problem.n, problem.k))
        launches = run.launches
    check_launches(launches, row.route, row.precision)


@pytest.mark.newest_triton
@pytest.mark.parametrize(
    "problem",
    [
        LinearProblem(8192, 4096, 512, "a16w4", layout="aiter"),
        MoeProblem(8192, 384, 7168, 384, 6, "a8w4", layout="aiter"),
        MoeProblem(512, 1024, 7168, 256, 16, "a8w4", layout="aiter"),
        MoeProblem(256, 384, 7168, 384, 6, "a8w4", layout="aiter"),
        MoeProblem(4096, 512, 3584, 896, 16, "a16w4", layout="aiter", activation=SiTU(gate_limit=4.0)),
        MoeProblem(64, 384, 3584, 896, 16, layout="aiter"),
        LinearProblem(1, 2880, 2880, dtype=torch.float16, rounding=MOE_ROUNDING, bias=torch.float32),
        LinearProblem(64, 2112, 7168, layout="aiter"),
        LinearProblem(4096, 5760, 2880, bias=torch.bfloat16),
        LinearProblem(32, 201088, 2880, "a16w4", layout="aiter"),
        LinearProblem(4096, 5760, 2880, "a16w4", layout="aiter"),
        LinearProblem(4096, 5760, 2880, "a16w4", torch.float16),
        LinearProblem(4096, 5760, 2880, "a8w4", layout="aiter", rotation=32),
        GPT_OSS,
        replace(GPT_OSS, precision="a8w4", rotation=32),
        replace(GPT_OSS, precision="a16w4"),
        MoeProblem(8192, 2048, 7168, 384, 8, layout="aiter"),  # banks over 4 GiB
    ],
    ids=lambda problem: (
        f"{problem.op} {problem.m}x{problem.n}x{problem.k} {problem.precision} {problem.dtype}"
    ),
)
def test_the_rules_heaviest_tiles_fit_and_use_the_fp4_instructions(problem):
    choice = fp4gemm.resolve(problem, "gfx950")
    check_launches(compiled_launches(problem, choice), choice.route, problem.precision)


@pytest.mark.newest_triton
@pytest.mark.parametrize("layout", ["aiter", "plain"])
def test_the_fused_k_loop_has_at_most_110_valu_instructions(layout):
    problem = LinearProblem(16, 4096, 4096, layout=layout)
    tile = Choice("direct", {"block_m": 16, "block_n": 64, "block_k": 256, "num_warps": 4, "lds_stages": 0})
    loop = compiled_launches(problem, fp4gemm.resolve(problem, "gfx950", route=tile))[0].resources.k_loop
    assert loop.starting_with(TO_FP4) == 16 * 256 // 2 // (4 * 64)  # one step, and no value converted twice
    assert loop.valu <= 110


@pytest.mark.newest_triton
@pytest.mark.parametrize("non_temporal", [False, True])
def test_non_temporal_marks_the_weight_loads(non_temporal):
    problem = MoeProblem(32, 256, 512, 8, 2, layout="aiter")
    choice = fp4gemm.resolve(problem, "gfx950", route=Choice("two_stage", {"non_temporal": non_temporal}))
    with only_compiling("gfx950") as kernels:
        launch_on_blanks(problem, choice)
    marked = [bool(re.search(r"_load_dwordx4 .* nt\b", kernel.asm["amdgcn"])) for kernel in kernels]
    assert marked == [False, non_temporal, non_temporal, False]


@pytest.mark.newest_triton
@pytest.mark.parametrize(
    "problem", [LinearProblem(16, 2112, 7168), MoeProblem(16, 512, 7168, 33, 9)], ids=["gemm", "moe"]
)
def test_a_leaderboard_row_compiles_for_sm_90_without_amds_instructions(problem):
    problem = replace(problem, layout="aiter", rounding=MOE_ROUNDING)
    choice = fp4gemm.resolve(problem, "gfx950")
    with only_compiling("sm_90") as kernels:
        launch_on_blanks(problem, replace(choice, config=without_amd(choice.config)))
    assert any(re.search(r"mma.*\.bf16", kernel.asm["ptx"]) for kernel in kernels)
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 64 * 1024 for kernel in kernels)
