import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import fp4gemm
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.target import target_of
from tests.nn.layers import addresses, half, inputs_for, random_experts, random_linear, relative
from tests.nn.tiny_models import TOKENS, convert_with_twin, logits, tiny, typical_error
from tests.support import exact_values, excess_error

pytestmark = pytest.mark.gpu


def captured(layer, inputs):
    layer(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(*inputs)

    def replay():
        graph.replay()
        return result.clone()

    return replay


@pytest.mark.parametrize("precision", ["a16w4", "a4w4"])
def test_stale_graph_replay_sees_new_weights(precision):
    layer = random_linear(256, 512, bias=False, precision=precision).cuda()
    x = half(4, 512).cuda()
    seen = fp4gemm.quantize(x).dequantize(torch.float64) if precision == "a4w4" else x.double()
    replay, before = captured(layer, [x]), addresses(layer)
    first, state = replay(), {key: value.cpu() for key, value in layer.state_dict().items()}
    layer.load_state_dict({**state, "weight_scales": state["weight_scales"] + 1})
    assert torch.equal(replay(), 2 * first)

    state["weight_scales"].random_(90, 160)
    layer.load_state_dict(state)
    assert excess_error(replay(), seen @ exact_values(*state.values()).cuda().T) < 1e-3
    assert addresses(layer) == before


def test_stale_graph_of_experts_sees_new_weights_and_routing():
    layer, other = random_experts().cuda(), random_experts()
    inputs = inputs_for(layer)
    replay = captured(layer, inputs)
    layer.load_state_dict(other.state_dict())
    fresh = inputs_for(other)
    for old, new in zip(inputs, fresh, strict=True):
        old.copy_(new)
    assert relative(replay().cpu(), other(*fresh)) < 2**-7


@pytest.mark.parametrize("make", [random_linear, random_experts])
def test_a_module_moves_to_the_gpu_and_back(make):
    layer = make()
    state = copy.deepcopy(layer.state_dict())
    fastest = prepared_layout(target_of(torch.device("cuda")).arch)
    assert {weight.layout for weight in layer.cuda().weights().values()} == {fastest}
    assert {weight.layout for weight in layer.cpu().weights().values()} == {"plain"}
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("make", [random_linear, random_experts])
def test_wrong_fake_op_with_cuda_graph_trees(make):
    layer = make().cuda()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead")
    with torch.no_grad():
        for tokens in (5, 5, 5, 7, 7, 7):
            inputs = inputs_for(layer, tokens)
            assert torch.equal(compiled(*inputs), layer(*inputs))


@pytest.mark.parametrize("make", [random_linear, random_experts])
def test_gradients_match_the_cpus(make):
    layer = make()
    x, *routing = inputs_for(layer)
    (expected,) = torch.autograd.grad(layer(x.requires_grad_(), *routing).sum(), x)
    (found,) = torch.autograd.grad(layer.cuda()(x.cuda(), *(each.cuda() for each in routing)).sum(), x)
    assert relative(found, expected) < 2**-7


def test_gpt_oss_converts_saves_and_loads_on_the_gpu(tmp_path):
    model, twin = convert_with_twin(tiny("gpt_oss").cuda())
    assert typical_error(logits(model), logits(twin)) < 0.03
    fp4gemm.nn.save(model, tmp_path)
    loaded = fp4gemm.nn.load(tmp_path, device="cuda")
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generate(TOKENS.cuda(), min_new_tokens=2, max_new_tokens=2).shape == (2, 18)


def test_an_adapter_trains_under_ddp_and_merges_on_the_gpu(tmp_path):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model.cuda()), config).train()

    models, gradients = [*map(adapted, convert_with_twin(tiny("llama", initializer_range=0.08)))], []
    dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for model in models:
            replicated = torch.nn.parallel.DistributedDataParallel(model, static_graph=True)
            replicated(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
            gradients.append(
                torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
            )
    finally:
        dist.destroy_process_group()
    assert relative(*gradients) < 0.1
    assert sum(isinstance(each, fp4gemm.nn.MXFP4Linear) for each in models[0].modules()) == 14
    assert typical_error(*(logits(each.merge_and_unload().eval()) for each in models)) < 0.03


def test_a_weight_on_the_gpu_is_read_written_and_moved():
    layer, x = random_linear(256, 512, bias=False).cuda(), half(4, 512).cuda()
    replay, values = captured(layer, [x]), layer.weight.dequantize(torch.bfloat16)
    first = replay()
    assert layer.weight.is_cuda and layer.weight.T.is_cuda and torch.equal(layer.weight.cpu(), values.cpu())
    assert torch.equal(layer.weight.to("cpu").to("cuda"), values)
    layer.weight.data.mul_(2)
    assert torch.equal(replay(), 2 * first)
    layer.weight[0].add_(0.001)
    values = 2 * values
    values[0] += 0.001
    assert type(layer) is torch.nn.Linear and torch.equal(layer.weight, values)


def test_parallel_styles_run_over_nccl(tmp_path):
    dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,))
        for layer, style in [
            (random_linear(), fp4gemm.nn.ColumnParallel(gather_output=True)),
            (random_linear(), fp4gemm.nn.RowParallel()),
            (random_experts(), fp4gemm.nn.TensorParallelExperts()),
            (random_experts(), fp4gemm.nn.ExpertParallel(tokens="sharded")),
        ]:
            inputs = inputs_for(layer.cuda())
            whole = layer(*inputs)
            assert relative(parallelize_module(layer, mesh, style)(*inputs), whole) < 2**-8
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")
@pytest.mark.parametrize("family", ["gemma4_text", "nemotron_h", "llama4_text"])
def test_other_experts_match_their_twins(family):
    model, twin = convert_with_twin(tiny(family, initializer_range=0.08), exclude="lm_head")
    assert typical_error(logits(model.cuda()).cpu(), logits(twin)) < 0.03


@pytest.mark.parametrize("where, home", [("device", "cuda"), ("work_device", "cpu")])
def test_a_model_on_the_cpu_is_calibrated_on_the_gpu(where, home):
    original, (*batches, unseen) = tiny("qwen3_moe", initializer_range=0.05), torch.randint(3, 15, (5, 8, 32))
    nearest = fp4gemm.nn.convert(copy.deepcopy(original), rotation=32, **{where: "cuda"})
    model = fp4gemm.nn.convert(copy.deepcopy(original), rotation=32, calibration=batches, **{where: "cuda"})
    assert {each.device.type for m in (model, nearest) for each in (*m.parameters(), *m.buffers())} == {home}
    errors = [
        typical_error(logits(each, unseen).cpu(), logits(original, unseen)) for each in (model, nearest)
    ]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("device_map", ["auto", {"model": 0, "lm_head": "cpu"}])
def test_a_device_map_places_a_model_as_it_is_quantised_or_opened(device_map, tmp_path):
    original, auto = tiny("qwen3_moe"), transformers.AutoModelForCausalLM
    original.save_pretrained(tmp_path / "floats")
    expected = logits(fp4gemm.nn.convert(original, exclude="lm_head", device="cuda"))
    config = fp4gemm.nn.Fp4GemmConfig()
    model = auto.from_pretrained(tmp_path / "floats", quantization_config=config, device_map=device_map)
    model.save_pretrained(tmp_path / "mxfp4")
    for each in model, fp4gemm.nn.load(tmp_path / "mxfp4", device_map=device_map):
        assert each.model.layers[0].mlp.experts.down.device.type == "cuda"
        assert torch.equal(logits(each).cuda(), expected)
