"""The way from each route to its launcher. The imports are late because they bring in Triton."""

from typing import Any

from fp4gemm.problem import LinearLauncher, LinearProblem, MoeLauncher, MoeProblem
from fp4gemm.target import Target


def build_direct(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.gfx950.kernels.dense import build_triton_direct

    return build_triton_direct(problem, target, **config)


def build_split_k(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.gfx950.kernels.dense import build_triton_split_k

    return build_triton_split_k(problem, target, **config)


def build_two_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.gfx950.kernels.dense import build_triton_two_pass

    return build_triton_two_pass(problem, target, **config)


def build_two_stage(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    from fp4gemm.backends.gfx950.kernels.moe import build_triton_two_stage

    return build_triton_two_stage(problem, target, **config)


def build_per_token(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    from fp4gemm.backends.gfx950.kernels.moe_per_token import build_gluon_per_token

    return build_gluon_per_token(problem, target, **config)


def build_hip_asm(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.gfx950.aiter.launchers import build_asm_gemm

    return build_asm_gemm(problem, target, **config)


def build_aiter_ck(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    from fp4gemm.backends.gfx950.aiter.launchers import build_ck_moe

    return build_ck_moe(problem, target, **config)
