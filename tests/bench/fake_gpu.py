"""Routes for the CPU that take a set time or go wrong in a set way, and a clock that reads their time.

`install` also runs in the worker processes, so everything here but the kernels and the clock is the product.
"""

import os
import signal
import time

import fp4gemm
from fp4gemm.backends import registry
from fp4gemm.backends.plain_torch.routes import PLAIN_TORCH
from fp4gemm.backends.route import Backend, Route
from fp4gemm.reference import build_torch_linear, build_torch_moe
from fp4gemm.tools.bench import comparison, floor
from fp4gemm.tools.bench.peers import Peer
from fp4gemm.tools.harness.cases import Errors

SOUND = {"usual": 10.0, "level": 9.9, "quick": 7.0, "slow": 20.0, "quicker": 6.0, "quickest": 5.5}
# What the tuner finds only by varying a fast kernel.
NEXT_STEP = {"quick": "quicker", "quicker": "quickest"}
# Each would win if it were timed.
FAULTY = dict.fromkeys(["skips_k_tail", "writes_nothing", "spoils_x", "raises", "crashes", "hangs"], 1.0)
TIMES = SOUND | FAULTY
clock = {"us": 0.0}


def timer(fn, repeats):
    fn()
    return clock["us"]


def build(problem, target, kernel):
    right = (build_torch_linear if problem.op == "linear" else build_torch_moe)(problem, target)

    def launch(operands, out):
        x = operands.x
        clock["us"] = TIMES[kernel]
        if kernel == "skips_k_tail":
            x = x.clone()
            x[:, -32:] = 0
        elif kernel == "raises":
            raise RuntimeError("out of registers")
        elif kernel == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kernel == "hangs":
            time.sleep(600)
        if kernel != "writes_nothing":
            right(operands._replace(x=x), out)
        if kernel == "spoils_x":
            x.zero_()

    return launch


def peer(us, factor=1, missing=None):
    def builder(case):
        def call(x):
            clock["us"] = us
            return case.run(x, "a16w4", "torch") * factor

        return call

    return Peer({"linear": builder, "moe": builder}, "a16w4", Errors(1e-2, 0.1), lambda: missing)


def peers_here():
    return {
        "Humming": peer(30.0),
        "nimble": peer(15.0),
        "careless": peer(1.0, factor=2),
        "absent": peer(1.0, missing="not installed"),
    }


def install(kernels, patch=setattr):
    """Gives the CPU a route named `fake`, whose rule picks the first of these kernels."""
    routes = tuple(
        Route(
            op=op,
            name="fake",
            build=build,
            supports=PLAIN_TORCH.find(op, "torch").supports,
            precompile=lambda problem, config: None,
            options={"kernel": tuple(TIMES)},
            complete=lambda given, problem, target: {"kernel": kernels[0], **given},
            candidates=lambda problem, target: [{"kernel": kernel} for kernel in kernels],
            variations=lambda config, problem, target: [
                {"kernel": NEXT_STEP.get(config["kernel"], kernels[0])}
            ],
        )
        for op in ("linear", "moe")
    )
    rules = dict.fromkeys(PLAIN_TORCH.rules, lambda problem, target: ("fake",))
    patch(registry, "PLAIN_TORCH", Backend(routes=routes + PLAIN_TORCH.routes, rules=rules))
    patch(comparison, "time_cold", timer)
    patch(comparison, "peers_here", peers_here)
    patch(floor, "floor_us", lambda case, repeats: 5.0)
    fp4gemm.reload_routes()
