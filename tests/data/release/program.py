"""A program written against release 756e4aa. It uses each public name, with each of its arguments."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp4gemm
import fp4gemm.nn
import fp4gemm.sim

BF16 = torch.bfloat16
ROUNDING = fp4gemm.Rounding(scale="floor", ties="away")
ACTIVATION = fp4gemm.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)


def normal(*shape):
    return torch.randn(shape, dtype=BF16)


def rounded(x):
    return fp4gemm.quantize(weight=x, rounding=ROUNDING).dequantize()


def assert_near(result, expected):
    assert (result.float() - expected).norm() < 0.01 * expected.norm()


def use_weights():
    w = fp4gemm.quantize(normal(32, 64))
    data, scales = w.to_packed()
    shuffled, shuffled_scales = w.to_aiter()
    forms = [
        fp4gemm.MXFP4Tensor(data=data, scales=scales, shape=w.shape, layout="plain", prepared=False),
        fp4gemm.MXFP4Tensor.from_packed(data=data, scales=scales),
        fp4gemm.MXFP4Tensor.from_aiter(data=shuffled, scales=shuffled_scales),
        w.with_layout(layout="hopper").to(device="cpu").clone().prepare(),
    ]
    for form in forms:
        assert torch.equal(form.dequantize(dtype=torch.float64), w.dequantize().double())
        assert torch.equal(form.read_rows(matrix=0, rows=slice(0, 32))[0], data)
    assert (w.shape, w.device.type, w.layout, w.prepared, w.nbytes) == ((32, 64), "cpu", "plain", False, 1088)


def use_linear():
    x, w, bias, out = normal(3, 64), fp4gemm.quantize(normal(32, 64)), normal(32), normal(3, 32)
    route = fp4gemm.Choice(route="torch", config={}, form="native")
    y = fp4gemm.linear(x=x, w=w, bias=bias, precision="a4w4", rounding=ROUNDING, route=route, out=out)
    assert y is out
    assert_near(y, rounded(x) @ w.dequantize().T + bias)
    assert torch.equal(fp4gemm.linear(x, w, bias, rounding=ROUNDING), y)
    assert_near(fp4gemm.linear(x, w, precision="a16w4"), x.float() @ w.dequantize().T)

    layer = fp4gemm.nn.MXFP4Linear(weight=w, bias=bias, precision="a4w4", rounding=ROUNDING)
    assert torch.equal(layer(input=x), y) and (layer.in_features, layer.out_features) == (64, 32)
    assert torch.equal(layer.weight.dequantize(), w.dequantize())
    layer.precision = "a16w4"
    assert torch.equal(layer(x), fp4gemm.nn.MXFP4Linear(w, bias)(x))
    plain = torch.nn.Linear(64, 32, bias=False, dtype=BF16).requires_grad_(False)
    layer = fp4gemm.nn.MXFP4Linear.from_linear(layer=plain, precision="a4w4", rounding=ROUNDING)
    assert_near(layer(x), rounded(x) @ rounded(plain.weight).T)


def use_moe():
    x, gate_up, down = (
        normal(3, 64),
        fp4gemm.quantize(normal(2, 64, 64) / 8),
        fp4gemm.quantize(normal(2, 64, 32)),
    )
    first_bias, second_bias, out = normal(2, 64), normal(2, 64), normal(3, 64)
    ids, weights = torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    y = fp4gemm.moe(
        x=x,
        gate_up=gate_up,
        down=down,
        topk_weights=weights,
        topk_ids=ids,
        precision="a16w4",
        rounding=ROUNDING,
        activation=ACTIVATION,
        gate_up_bias=first_bias,
        down_bias=second_bias,
        expert_map=torch.tensor([1, -1]),
        route="torch",
        out=out,
    )
    gate, up = (x.float() @ gate_up.dequantize()[1].T + first_bias[1]).chunk(2, 1)
    hidden = gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)
    assert y is out
    assert_near(y, (hidden @ down.dequantize()[1].T + second_bias[1]) * weights[:, :1])

    experts = fp4gemm.nn.MXFP4Experts(
        gate_up=gate_up,
        down=down,
        gate_up_bias=first_bias,
        down_bias=second_bias,
        activation=ACTIVATION,
        precision="a16w4",
        rounding=ROUNDING,
    )
    assert torch.equal(
        experts(hidden_states=x, top_k_index=torch.tensor([[1, -1]] * 3), top_k_weights=weights), y
    )
    assert (experts.num_experts, experts.gate_up.shape, experts.down.shape) == (2, gate_up.shape, down.shape)
    fp4gemm.nn.warm_up(experts, x, ids, weights, max_tokens=2)
    assert torch.equal(
        fp4gemm.nn.MXFP4Experts(gate_up, down)(x, ids, weights),
        fp4gemm.moe(x, gate_up, down, weights, ids, precision="a16w4"),
    )


def use_routes():
    common = "a4w4", BF16, "aiter", ROUNDING
    linear = fp4gemm.LinearProblem(
        m=16, n=2112, k=7168, precision="a4w4", dtype=BF16, layout="aiter", rounding=ROUNDING, bias=BF16
    )
    moe = fp4gemm.MoeProblem(
        m=16,
        n=256,
        k=7168,
        experts=257,
        top_k=9,
        precision="a4w4",
        dtype=BF16,
        layout="aiter",
        rounding=ROUNDING,
        activation=ACTIVATION,
        topk_weights=BF16,
        topk_ids=torch.int64,
        gate_up_bias=BF16,
        down_bias=BF16,
        expert_map=torch.int32,
    )
    assert linear == fp4gemm.LinearProblem(16, 2112, 7168, *common, BF16)
    assert (linear.op, moe.op, fp4gemm.resolve(moe, "gfx950").route) == ("linear", "moe", "two_stage")
    fp4gemm.reload_routes()
    choice = fp4gemm.resolve(problem=linear, arch="gfx950", route=fp4gemm.Choice("split_k", {"splits": 7}))
    assert (choice.route, choice.config["splits"], choice.form) == ("split_k", 7, "native")


class Tokenizer:
    def save_pretrained(self, folder):
        Path(folder, "tokenizer.json").write_text("{}")


def use_models():
    layers, seen = torch.nn.Sequential(*(torch.nn.Linear(32, 32, dtype=BF16) for _ in range(2))), []
    model = fp4gemm.nn.convert(
        model=layers,
        precision="a4w4",
        rounding=ROUNDING,
        exclude=["1"],
        device="cpu",
        progress=lambda layer, count: seen.append((layer, count)),
    )
    [(layer, count)] = seen
    same = fp4gemm.nn.ConvertedLayer(
        name="0", bytes_before=layer.bytes_before, bytes_after=layer.bytes_after, error=layer.error
    )
    assert count == 1 and 0 < layer.error < 0.2 and layer.bytes_after < layer.bytes_before / 3
    report = fp4gemm.nn.ConversionReport(converted=[same], skipped=model.conversion_report.skipped)
    assert report.converted == model.conversion_report.converted
    fp4gemm.nn.warm_up(model=model, max_tokens=2, input=normal(1, 32))

    source, tokens = Path(__file__).with_name("gpt-oss"), torch.arange(8)[None]
    model = fp4gemm.nn.load(
        source=source, device="cpu", dtype=BF16, precision="a4w4", revision=None, attn_implementation="eager"
    )
    with tempfile.TemporaryDirectory() as folder:
        fp4gemm.nn.save(
            model=model, folder=folder, format="quark", tokenizer=Tokenizer(), max_shard_size=8000
        )
        assert Path(folder, "tokenizer.json").exists() and len(list(Path(folder).glob("*.safetensors"))) > 1
        assert torch.equal(fp4gemm.nn.load(folder)(tokens).logits, model(tokens).logits)


def use_parallel_styles():
    """As the first of two ranks. torch's fake process group needs no other process, and moves no data."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, w = init_device_mesh("cpu", (2,)), fp4gemm.quantize(normal(192, 192))
        banks = fp4gemm.quantize(normal(4, 128, 32)), fp4gemm.quantize(normal(4, 32, 64))
        for style, shape in (
            (fp4gemm.nn.ColumnParallel(unit=64, gather_output=True), (128, 192)),
            (fp4gemm.nn.RowParallel(unit=64, split_input=True), (192, 128)),
        ):
            assert parallelize_module(fp4gemm.nn.MXFP4Linear(w), mesh, style).weight.shape == shape
        for style, shape in (
            (fp4gemm.nn.TensorParallelExperts(), (4, 32, 32)),
            (fp4gemm.nn.ExpertParallel(tokens="sharded"), (2, 32, 64)),
        ):
            assert parallelize_module(fp4gemm.nn.MXFP4Experts(*banks), mesh, style).down.shape == shape
    finally:
        dist.destroy_process_group()


def use_simulator():
    x, w = normal(16, 256), fp4gemm.quantize(normal(64, 256))
    with fp4gemm.sim.gfx950(execute=True, aiter=False) as run:
        w = w.prepare()
        y = fp4gemm.linear(x, w, route="direct")
    assert_close(y, fp4gemm.linear(x, w))
    [launch] = run.launches
    for report in run, launch:
        assert report.bytes_written(tensor=y) == y.nbytes
        assert report.bytes_read(tensor=x) >= report.distinct_bytes_read(tensor=x) >= x.nbytes
        assert sum(report.load_widths(tensor=w.data).values()) >= w.data.nbytes
        counts = report.instructions
        assert (
            counts.mfma == counts.starting_with("v_mfma")
            and counts.valu > counts.lds
            and counts.loads
            and counts.stores
        )
    assert (
        launch.resources.lds_bytes <= fp4gemm.sim.LDS_LIMIT == 160 * 1024 and fp4gemm.sim.COMPUTE_UNITS == 256
    )

    counts = fp4gemm.sim.InstructionCounts(["v_add_u32", "ds_read_b32"])
    resources = fp4gemm.sim.Resources(
        vgprs=1,
        sgprs=2,
        spills=0,
        scratch_bytes=0,
        lds_bytes=0,
        workgroups=1,
        waves_per_workgroup=1,
        instructions=counts,
        k_loop=None,
    )
    launch = fp4gemm.sim.Launch(
        name="k", grid=(1, 1, 1), resources=resources, instructions=counts, traffic=[]
    )
    assert fp4gemm.sim.Run(execute=False, launches=[launch, launch]).instructions.lds == 2
    for error in (
        fp4gemm.sim.MissingBarrier,
        fp4gemm.sim.MissingWait,
        fp4gemm.sim.OutOfBounds,
        fp4gemm.sim.UnsupportedInstruction,
    ):
        assert issubclass(error, fp4gemm.sim.SimulationError)
    assert issubclass(fp4gemm.sim.MissingTool, Exception)
    kernels = os.environ["FP4GEMM_AITER_KERNELS"]
    assert len(list(fp4gemm.sim.fetch_aiter_kernels(folder=kernels).glob("*.co"))) == 35


PARTS = use_weights, use_linear, use_moe, use_routes, use_models, use_parallel_styles, use_simulator

if __name__ == "__main__":
    for part in PARTS:
        torch.manual_seed(0)
        part()
        print(part.__name__, "passed on", Path(fp4gemm.__file__).parent)
