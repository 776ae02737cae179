"""What only aiter or a GPU's dispatcher would set up in an engine, set up here on vLLM's own classes."""

import dataclasses
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.contract.cases import exact_moe, random_layer
from tests.vllm.checkpoints import write
from tests.vllm.engines import in_process
from tests.vllm.layers import DEVICE, one_rank

ROUTED, HIDDEN, INTER, TOP_K = 4, 256, 96, 2
MOE = "vllm.model_executor.layers.fused_moe"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its config alone is read."""
    return write(tmp_path_factory.mktemp("model"), "qwen3_moe", "quark")


class OnThisDevice(torch.overrides.TorchFunctionMode):
    """vLLM makes aiter's routing tables on "cuda"."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        return function(*args, **kwargs | ({"device": DEVICE} if kwargs.get("device") == "cuda" else {}))


def build(config, layer=None, parallel=None, **options):
    """vLLM's whole MoE layer, with `layer`'s weights. `parallel` changes what it knows of the ranks."""
    from vllm.model_executor.layers.fused_moe import layer as factory

    ranks = factory.make_parallel_config(None, None, None, False, config.parallel_config)
    with (
        mock.patch.object(
            factory, "make_parallel_config", lambda **_: dataclasses.replace(ranks, **parallel or {})
        ),
        torch.device(DEVICE),
        OnThisDevice(),
    ):
        options |= {"quant_config": config.quant_config, "prefix": "model.layers.0.mlp.experts"}
        runner = factory.FusedMoEFactory(ROUTED, TOP_K, HIDDEN, INTER, params_dtype=torch.bfloat16, **options)
    if layer:
        list(runner.load_weights(checkpoint_of(layer)))
        runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    return runner


def checkpoint_of(layer):
    for part, *banks in zip(
        ("weight", "weight_scale"), *(bank.to_packed() for bank in layer[1:3]), strict=True
    ):
        for expert, (gate_up, down) in enumerate(zip(*banks, strict=True)):
            for key, matrix in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                yield f"{expert}.{key}_proj.{part}", matrix


def layer_of(experts):
    torch.manual_seed(0)
    return random_layer(9, experts, HIDDEN, INTER, TOP_K)


def routed_by(logits, layer):
    weights, ids = logits.softmax(1).topk(TOP_K)
    return layer._replace(topk_weights=weights / weights.sum(1, keepdim=True), topk_ids=ids.int())


def with_shared_slot(layer):
    pad = torch.nn.functional.pad
    weights, ids = pad(layer.topk_weights, (0, 1), value=1.0), pad(layer.topk_ids, (0, 1), value=ROUTED)
    return layer._replace(topk_weights=weights, topk_ids=ids)


def error_of(result, layer):
    exact = exact_moe(layer, precision="a16w4")
    return float((result.cpu() - exact).norm() / exact.norm())


@contextmanager
def forward_pass(config):
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, config), torch.inference_mode():
        yield


def error_with_a_shared_slot_from_the_router(folder):
    from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter

    layer, logits = layer_of(ROUTED + 1), torch.randn(9, ROUTED)
    with one_rank(folder) as config:
        # On a CPU, vLLM would pick a router that adds no such slot.
        router = FusedTopKBiasRouter(
            TOP_K,
            ROUTED,
            torch.zeros(ROUTED, device=DEVICE),
            scoring_func="softmax",
            num_fused_shared_experts=1,
        )
        runner = build(config, layer, n_shared_experts=1, fuse_shared_experts=True, router=router)
        with forward_pass(config):
            result = runner(layer.x.to(DEVICE), logits.to(DEVICE))
    return error_of(result, with_shared_slot(routed_by(logits, layer)))


def result_of_one_rank_with_aiters_tables(folder, rank):
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe

    layer = routed_by(torch.arange(9 * ROUTED).view(9, -1).sin(), layer_of(ROUTED + 1))
    with one_rank(folder) as config, mock.patch.object(rocm_aiter_ops, "is_fused_moe_enabled", lambda: True):
        parallel = {"use_ep": True, "ep_size": 2, "ep_rank": rank}
        runner = build(config, layer, parallel, n_shared_experts=1, fuse_shared_experts=True)
        # aiter's routers fill the first columns. The others give each token's shared slot to one rank.
        weights, ids = (table[:9] for table in rocm_aiter_moe.aiter_topK_meta_data)
        weights[:, :TOP_K], ids[:, :TOP_K] = layer.topk_weights, layer.topk_ids
        return runner.routed_experts.forward_modular(layer.x.to(DEVICE), weights, ids).tolist()


def test_a_fused_shared_expert(folder):
    assert in_process(error_with_a_shared_slot_from_the_router, folder)[0] < 2**-8


def test_a_fused_shared_expert_counts_once_among_expert_parallel_ranks(folder):
    results = [in_process(result_of_one_rank_with_aiters_tables, folder, rank)[0] for rank in (0, 1)]
    layer = routed_by(torch.arange(9 * ROUTED).view(9, -1).sin(), layer_of(ROUTED + 1))
    assert error_of(torch.tensor(results).sum(0), with_shared_slot(layer)) < 2**-8


def error_with_a_padded_hidden_size(folder):
    layer, logits = layer_of(ROUTED), torch.randn(9, ROUTED)
    with (
        one_rank(folder) as config,
        mock.patch(f"{MOE}.all2all_utils.maybe_roundup_layer_hidden_size") as size,
    ):
        size.return_value = HIDDEN + 128
        runner = build(config, layer)
        assert runner.routed_experts.hidden_size == HIDDEN + 128
        with forward_pass(config):
            return error_of(runner(layer.x.to(DEVICE), logits.to(DEVICE)), routed_by(logits, layer))


def test_a_dispatcher_may_pad_the_hidden_size(folder):
    """As DeepEP's low-latency one does for GPT-OSS."""
    assert in_process(error_with_a_padded_hidden_size, folder)[0] < 2**-8


def error_through_mori(folder):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.layers.fused_moe.prepare_finalize import mori

    layer, stale = layer_of(ROUTED), 23

    def dispatch(x, weights, scales, ids):
        x, weights = (
            torch.cat([each, each.new_full((stale, each.shape[1]), torch.nan)]) for each in (x, weights)
        )
        return x, weights, None, torch.cat([ids, ids.new_ones(stale, TOP_K)]), ids.new_tensor([len(ids)])

    def combine(results, weights, ids):
        assert (results[len(ids) :] == 0).all(), "experts ran on the buffer's stale rows"
        return (results,)

    with one_rank(folder) as config:
        experts = build(config, layer).routed_experts
        FusedMoEConfig.use_mori_epv1_kernels = True
        library = SimpleNamespace(dispatch=dispatch, combine=combine)
        experts.quant_method.use_dispatcher(experts, mori.MoriPrepareAndFinalize(library, 32, 1))
        return error_of(experts.forward_modular(*(each.to(DEVICE) for each in (layer.x, *layer[3:]))), layer)


def with_a_module_named_mori(function, *args):
    with mock.patch.dict("sys.modules", mori=mock.MagicMock()):
        return function(*args)


def test_vllms_mori_dispatcher_over_a_stand_in_for_its_library(folder):
    assert in_process(with_a_module_named_mori, error_through_mori, folder)[0] < 2**-8


def build_with(folder, engine, elastic=False, **options):
    with one_rank(folder, **engine) as config:
        config.parallel_config.enable_elastic_ep = elastic
        build(config, **options)


def ranks_over(backend):
    return {"use_ep": True, "dp_size": 2, "ep_size": 2, "all2all_backend": backend}


@pytest.mark.parametrize(
    ("engine", "options", "cause"),
    [
        ({}, {"parallel": ranks_over("moonep")}, "moonep, which works only with its own experts"),
        ({}, {"parallel": ranks_over("passthrough")}, "passthrough, which works only with its own experts"),
        ({}, {"elastic": True}, "which --enable-elastic-ep allows"),
        (
            {},
            {"parallel": ranks_over("nixl_ep"), "n_shared_experts": 1, "fuse_shared_experts": True},
            "nixl_ep sends no tokens to fused shared experts; set VLLM_ROCM_USE_AITER_FUSION_SHARED",
        ),
        (
            {"additional_config": {"decode_backend": "latency_specialized"}},
            {},
            "latency_specialized, whose kernels read the weights themselves",
        ),
        ({}, {"intermediate_size_unpadded": 48}, "vLLM would cut its weights every 48 rows"),
    ],
    ids=["moonep", "passthrough", "elastic", "shared", "decode", "padded"],
)
def test_what_is_unsupported_is_refused_as_the_layer_is_built(folder, engine, options, cause):
    with pytest.raises(ValueError, match=f"fp4gemm cannot run model.layers.0.mlp.experts: .*{cause}"):
        in_process(build_with, folder, engine, **options)


def hook_into_the_sum(folder):
    with one_rank(folder) as config:
        method = build(config, layer_of(ROUTED)).routed_experts.quant_method
        method.moe_kernel.fused_experts.post_gemm2_hook = print


def test_a_model_that_normalises_each_experts_output_is_refused(folder):
    with pytest.raises(ValueError, match="works on each expert's output before their sum"):
        in_process(hook_into_the_sum, folder)
