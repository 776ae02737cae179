"""On massive channels, a sum's last bits can flip codes of the intermediate. That must cost no accuracy."""

import pytest
import torch

from tests.contract.cases import Layer, exact_moe, random_layer
from tests.contract.routes import on_routes


@on_routes("moe", precisions=True)
@pytest.mark.parametrize(("factor", "rotated"), [(100, False), (3000, False), (3000, True)])
def test_a_result_is_as_near_the_unrounded_one_as_the_references(route, precision, factor, rotated):
    """The simulator and the CPU take a smaller layer than a GPU."""
    sizes = (512, 16, 7168, 256, 8) if route.place == "gpu" else (16,)
    layer = Layer(*(part.to(route.device) for part in random_layer(*sizes, device=route.device)))
    layer.x[:, torch.randperm(layer.x.shape[1])[:8]] *= factor
    layer = layer.rotated() if rotated else layer
    y = route.moe(*layer, precision=precision)
    # With x in float64, neither the rotation nor the intermediate is rounded to 16 bits.
    unrounded = exact_moe(layer._replace(x=layer.x.double()), precision="a16w4").cpu()
    reference = exact_moe(layer, precision=precision).cpu()
    assert (y - unrounded).norm() <= 1.05 * (reference.to(y.dtype) - unrounded).norm()
