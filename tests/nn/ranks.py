"""Runs each parallel case on real processes over gloo, and saves what every rank saw.

    python -m tests.nn.ranks FOLDER WORLD_SIZE...

The ranks are forked, so that torch is imported once for them all.
"""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import fp4gemm
from fp4gemm.format.layouts import PREPARED_LAYOUTS
from fp4gemm.nn import ColumnParallel, ExpertParallel, MXFP4Linear, RowParallel, TensorParallelExperts
from tests.nn.layers import half, inputs_for, random_experts, random_linear

INTERMEDIATE = 2880  # 90 blocks, which neither 4 nor 8 ranks divide
SETTINGS = {
    "a16w4": {"precision": "a16w4"},
    "a4w4": {"precision": "a4w4"},
    "rotated a8w4": {"precision": "a8w4", "rotation": 32},
}


def held_bytes(module):
    return sum(
        buffer.untyped_storage().nbytes() for buffer in module.buffers() if buffer.dtype == torch.uint8
    )


def before_and_after(layer, inputs, mesh, plan):
    whole, size = layer(*inputs), held_bytes(layer)
    parallelize_module(layer, mesh, plan)
    return {"whole": whole, "sharded": layer(*inputs), "held": held_bytes(layer) / size}


def keep_last_columns(layer, key):
    state = {name: value.clone() for name, value in layer.state_dict().items()}
    state[key][..., :-32] = 0
    layer.load_state_dict(state)
    return layer


def cases(mesh):
    rank = mesh.get_local_rank()
    for precision, options in SETTINGS.items():
        mlp = nn.Sequential(
            random_linear(INTERMEDIATE, 64, **options), nn.SiLU(), random_linear(40, INTERMEDIATE, **options)
        )
        yield f"mlp {precision}", mlp, [half(2, 3, 64)], {"0": ColumnParallel(), "2": RowParallel()}
        experts = random_experts(2, 32, INTERMEDIATE, **options)
        yield f"tensor experts {precision}", experts, inputs_for(experts), TensorParallelExperts()
        experts = random_experts(11, **options)
        yield f"replicated tokens {precision}", experts, inputs_for(experts, 16), ExpertParallel()
        experts = random_experts(11, **options)
        own = [inputs_for(experts, 0 if each == 1 else 3 + each) for each in range(mesh.size())][rank]
        yield f"sharded tokens {precision}", experts, own, ExpertParallel(tokens="sharded")

    experts = random_experts(2, 32, INTERMEDIATE, activation=fp4gemm.ReLU2(), weigh_input=True)
    yield "ungated", experts, inputs_for(experts), TensorParallelExperts()
    layer = keep_last_columns(random_linear(40, INTERMEDIATE, bias=False), "weight_blocks")
    yield "last columns", layer, inputs_for(layer), RowParallel(split_input=True)
    experts = keep_last_columns(random_experts(2, 32, INTERMEDIATE), "down_blocks")
    experts.down_bias = None
    yield "last columns of experts", experts, inputs_for(experts), TensorParallelExperts()
    layer = MXFP4Linear(fp4gemm.quantize(torch.zeros(8, INTERMEDIATE)), half(8))
    yield "bias once", layer, inputs_for(layer), RowParallel(split_input=True)
    layer = random_linear(333)
    yield "gathered", layer, inputs_for(layer), ColumnParallel(gather_output=True)
    layer = random_linear(40, INTERMEDIATE)
    yield "no rows", layer, inputs_for(layer, 0), RowParallel(split_input=True)
    experts = random_experts(11)
    x, ids, weights = inputs_for(experts)
    yield "one busy rank", experts, [x + rank, ids * 0, weights], ExpertParallel(tokens="sharded")


def refusals(mesh):
    def sharded(layer, style):
        return parallelize_module(layer, mesh, style)

    wide = sharded(random_linear(8, INTERMEDIATE), RowParallel(split_input=True))
    attempts = {
        "too few blocks": lambda: sharded(random_linear(8, 32), RowParallel()),
        "not converted": lambda: sharded(nn.Linear(512, 512), ColumnParallel()),
        "twice": lambda: sharded(wide, RowParallel()),
        "wrong width": lambda: wide(half(1, INTERMEDIATE + 32)),
        "gradient": lambda: wide(half(1, INTERMEDIATE, grad=True)).sum().backward(),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except (ValueError, TypeError, NotImplementedError) as error:
            yield name, str(error)


def data_parallel(mesh):
    """A float layer trains before frozen ones, each rank on its own row. Returns the gradient, two ways."""
    model = nn.Sequential(
        nn.Linear(64, 64).bfloat16(), random_linear(64, 64, rotation=32), random_linear(8, 64)
    )
    x = half(mesh.size(), 64)
    (whole,) = torch.autograd.grad(model(x).sum() / mesh.size(), model[0].weight)
    replicated = nn.parallel.DistributedDataParallel(model)
    replicated(x[mesh.get_local_rank()]).sum().backward()
    packed = sum(isinstance(each, MXFP4Linear) for each in model)
    return {"whole": whole, "sharded": model[0].weight.grad, "packed": packed}


def run_rank(rank, world, folder):
    store = (folder / f"store{world}").as_uri()
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=world, timeout=timedelta(minutes=3)
    )
    mesh = init_device_mesh("cpu", (world,))
    torch.manual_seed(0)
    if world == 2:
        PREPARED_LAYOUTS["cpu"] = "hopper"
    seen = {name: before_and_after(layer, inputs, mesh, plan) for name, layer, inputs, plan in cases(mesh)}
    if world == 2:
        mlp = nn.Sequential(random_linear(96, 64), random_linear(64, 96), random_linear(70, 64))
        plan = {"0": ColumnParallel(), "1": RowParallel(), "2": ColumnParallel(gather_output=True)}
        compiled = torch.compile(parallelize_module(mlp, mesh, plan), fullgraph=True, backend="aot_eager")
        x = half(3, 64)
        seen["compiled"] = {"whole": mlp(x), "sharded": compiled(x)}
        seen["data parallel"] = data_parallel(mesh)
    torch.save(seen | dict(refusals(mesh)), folder / f"{world}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo

    torch.set_num_threads(1)
    for world in map(int, sys.argv[2:]):
        torch.multiprocessing.start_processes(
            run_rank, (world, Path(sys.argv[1])), world, start_method="fork"
        )
