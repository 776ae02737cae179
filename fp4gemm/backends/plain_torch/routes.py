"""The `torch` route, which runs the definition. It is the CPU's default, and every GPU's last resort."""

from fp4gemm.activation import GeGLU, ReLU2, SwiGLU
from fp4gemm.backends.plain_torch.gradients import linear_gradient, moe_gradients
from fp4gemm.backends.route import Backend, Gradients, Route
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.problem import ANY_BIAS, ANY_DTYPE_AND_ROUNDING, ANY_MOE_OPERANDS
from fp4gemm.reference import build_torch_linear, build_torch_moe

_SUPPORTS = {
    "precision": ("a4w4", "a8w4", "a16w4"),
    "layout": (str,),
    "rotation": ROTATIONS,
    **ANY_DTYPE_AND_ROUNDING,
}

PLAIN_TORCH = Backend(
    routes=tuple(
        Route(op=op, name="torch", build=build, supports=_SUPPORTS | operands, precompile=lambda *_: None)
        for op, build, operands in (
            ("linear", build_torch_linear, ANY_BIAS),
            ("moe", build_torch_moe, {**ANY_MOE_OPERANDS, "activation": (SwiGLU, GeGLU, ReLU2)}),
        )
    ),
    rules=dict.fromkeys(("linear", "moe"), lambda problem, target: ("torch",)),
    gradients=Gradients(linear_gradient, moe_gradients),
)
