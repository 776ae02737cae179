"""Each of Composable Kernel's stages that `aiter_ck` accepts, executed beside the other stage's stand-in."""

import sys

import pytest

import fp4gemm
from fp4gemm import Choice
from fp4gemm.backends.gfx950.aiter import ck_moe
from fp4gemm.sim.code_object import load_kernels
from scripts.rocm.ck_build import STAGES, Stage
from scripts.rocm.ck_launcher import install_ck_stages
from tests.aiter import stand_in
from tests.aiter.test_aiter_ck import relative_error
from tests.contract.cases import AWAY, exact_moe, random_layer
from tests.contract.probes import Allocations
from tests.contract.routes import Runner

pytestmark = [pytest.mark.sim, pytest.mark.rocm]

SMALL_DOWN = Stage("stage2", "64x32x32x128_1x1")
# CK has a kernel with a main loop and one without, each for an odd and for an even number of steps.
LENGTHS = {"stage1": (256, 512, 768, 1024, 1280, 7168), "stage2": (256, 512, 768, 1024, 1280, 2048)}


def execute(stage, k):
    """The result's error, and the name of CK's kernel."""
    if not stage.library.exists():
        pytest.skip(f"{stage} is not built")
    sizes = {"hidden": k, "inter": 512} if stage.name == "stage1" else {"hidden": 512, "inter": k}
    layer, other = random_layer(210, experts=3, **sizes), f"ck_moe_stage{3 - int(stage.name[-1])}_fwd"
    with fp4gemm.sim.gfx950() as run, Allocations(0xFF):
        stand_in.install(stand_in.COMMITS[0])
        install_ck_stages(run)
        setattr(sys.modules["aiter"], other, getattr(stand_in, other))
        choice = Choice("aiter_ck", {stage.name: stage.tile})
        y = Runner("sim", "aiter_ck").moe(*layer, rounding=AWAY, route=choice)
    return relative_error(y, exact_moe(layer, rounding=AWAY)), run.launches[-1].name


@pytest.mark.parametrize("stage", STAGES, ids=str)
def test_every_kernel_of_a_stage_that_a_call_can_reach(stage):
    lengths = (256,) if stage == SMALL_DOWN else LENGTHS[stage.name]
    errors, kernels = zip(*(execute(stage, k) for k in lengths), strict=True)
    assert max(errors) <= 2**-7
    assert stage == SMALL_DOWN or len(set(kernels)) == 4
    assert set(kernels) <= set(load_kernels(stage.code_object.read_bytes()))


def test_the_small_down_stage_races_where_it_is_refused(monkeypatch):
    monkeypatch.setattr(ck_moe, "_CK_SMALL_LONGEST_K", 512)
    with pytest.raises(fp4gemm.sim.MissingWait, match="LDS bytes are still being loaded"):
        execute(SMALL_DOWN, 512)
