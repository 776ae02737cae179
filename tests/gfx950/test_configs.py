"""Any config of Triton's own K loop must be right. Triton picks its layouts afresh for each one."""

import random

import pytest
import torch

from fp4gemm import Choice, LinearProblem
from fp4gemm.backends.gfx950.routes import GFX950
from tests.gfx950.calls import check_in_simulator

pytestmark = pytest.mark.sim


@pytest.mark.parametrize("seed", range(10))
def test_a_random_config(seed):
    pick = random.Random(seed).choice
    sizes = pick([1, 19, 130]), pick([5, 130, 256]), pick([32, 224, 1024, 2080])
    forms = pick(["a4w4", "a8w4", "a16w4"]), pick([torch.bfloat16, torch.float16]), pick(["aiter", "plain"])
    problem = LinearProblem(*sizes, *forms, rotation=pick([None, None, 32]))
    route = GFX950.find("linear", pick(["direct", "split_k", "two_pass"]))
    configs = ({option: pick(values) for option, values in route.options.items()} for _ in range(1000))
    configs = ({**config, "lds_stages": 0} for config in configs)
    config = next(config for config in configs if not route.rejects(config, problem, None))
    check_in_simulator(problem, Choice(route.name, config))


@pytest.mark.parametrize(("block_n", "block_k", "num_warps"), [(32, 128, 2), (32, 256, 4), (128, 128, 8)])
def test_a16w4_with_one_scale_for_each_lane(block_n, block_k, num_warps):
    """The thinnest tiles that are accepted. With a ragged K, Triton 3.6 miscompiles thinner ones."""
    config = {"block_n": block_n, "block_k": block_k, "num_warps": num_warps}
    check_in_simulator(LinearProblem(16, 48, 352, "a16w4", layout="aiter"), Choice("direct", config))
