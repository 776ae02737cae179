import copy
import threading

import pytest
import torch
from torch import nn

import fp4gemm
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.nn import MXFP4Linear, convert
from fp4gemm.nn.calibration import blocks, observers
from fp4gemm.nn.calibration.gptq import gptq
from fp4gemm.nn.calibration.lockstep import Pass
from tests.nn.layers import relative
from tests.nn.tiny_models import logits, tiny

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def text(batches=4, rows=8):
    """Few distinct tokens, so that inputs have the structure which GPTQ uses."""
    return list(torch.randint(3, 15, (batches, rows, 32)))


def passes_left():
    """The progress bar's thread ends in its own time, so not every thread counts."""
    return [each for each in threading.enumerate() if isinstance(each, Pass)]


def correlated(tokens, k):
    mixing = torch.randn(k, k, generator=torch.Generator().manual_seed(k)) * torch.logspace(0, -2, k)[:, None]
    return torch.randn(tokens, k) @ mixing


def textbook_gptq(w, hessian, steps):
    """The paper's form, in float64, with the inverse Hessian updated after each column."""
    w, result = w.clone(), torch.empty_like(w)
    inverse = torch.linalg.inv(hessian + 0.01 * hessian.diag().mean() * torch.eye(len(hessian)))
    for i in hessian.diag().argsort(descending=True).tolist():
        step = steps[:, i // 32]
        result[:, i] = GRID[((w[:, i] / step).abs()[:, None] - GRID).abs().argmin(1)] * w[:, i].sign() * step
        w -= torch.outer((w[:, i] - result[:, i]) / inverse[i, i], inverse[i])
        inverse = inverse - torch.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    return result


@pytest.mark.parametrize("rotation", [None, 32])
def test_gptq_is_the_papers_algorithm(rotation):
    w, x = torch.randn(2, 24, 160), torch.stack([correlated(4000, 160), torch.randn(4000, 160)])
    ours = gptq(w, x.mT @ x, torch.tensor([4000, 4000]), fp4gemm.Rounding(), rotation)
    stored = rotate_blocks(ours.dequantize(torch.float64), rotation)
    w, x = rotate_blocks(w.double(), rotation), rotate_blocks(x.double(), rotation)
    for each in range(2):
        expected = textbook_gptq(w[each], x[each].T @ x[each], 2.0 ** (ours.scales[each].double() - 127))
        # A near tie that falls the other way in fp32 changes the rest of its row.
        assert torch.isclose(stored[each], expected, atol=1e-6).all(1).sum() >= 22


def test_a_lone_layer_keeps_its_outputs_on_inputs_that_it_never_saw():
    layer, unseen = nn.Linear(96, 40), correlated(500, 96)
    nearest = convert(copy.deepcopy(layer))
    calibrated = convert(copy.deepcopy(layer), rotation=32, calibration=correlated(2000, 96))
    assert isinstance(calibrated, MXFP4Linear) and calibrated.weight.rotation == 32
    assert relative(calibrated(unseen), layer(unseen)) < 0.5 * relative(nearest(unseen), layer(unseen))


@pytest.mark.parametrize(
    "family, exclude",
    [
        ("llama", "lm_head"),
        ("qwen3_moe", []),
        ("gpt_oss", ["self_attn", "lm_head"]),
        ("llama4_text", ["self_attn", "shared_expert", "router", "lm_head"]),
    ],
)
def test_a_model_stays_nearer_to_itself(family, exclude):
    original, (unseen,) = tiny(family, torch.float32, initializer_range=0.05), text(1)
    nearest = convert(copy.deepcopy(original), rotation=32, exclude=exclude)
    calibrated = convert(copy.deepcopy(original), rotation=32, calibration=text(), exclude=exclude)
    errors = [
        (logits(each, unseen) - logits(original, unseen)).norm(dim=-1).median()
        for each in (calibrated, nearest)
    ]
    assert errors[0] < 0.7 * errors[1]
    assert len(calibrated.conversion_report.converted) == len(nearest.conversion_report.converted)


def test_each_layer_is_calibrated_on_what_the_float_model_gives_it(monkeypatch):
    model, batches, expected, found = tiny("llama", torch.float32), text(3), [], []
    last = model.model.layers[1].mlp.down_proj
    with last.register_forward_pre_hook(lambda _, inputs: expected.append(inputs[0].flatten(0, 1))):
        for batch in batches:
            logits(model, batch)
    monkeypatch.setattr(observers, "gptq", lambda w, h, *rest: found.append(h.clone()) or gptq(w, h, *rest))
    convert(model, calibration=iter(batches), exclude="lm_head", work_device="cpu")
    assert len(found) == 8  # q, k and v share one, as do gate and up
    capped = torch.cat([each.renorm(2, 0, each.norm(dim=1).median()) for each in expected])
    assert relative(found[-1][0], capped.T @ capped) < 1e-5


def test_a_token_with_massive_activations_does_not_drown_the_others():
    layer, seen, unseen = nn.Linear(96, 40), correlated(2000, 96), correlated(500, 96)
    massive = seen.clone()
    massive[::250, 3] = 1e4
    usual, found = (
        relative(convert(copy.deepcopy(layer), calibration=each[None])(unseen), layer(unseen))
        for each in (seen, massive)
    )
    assert found < 1.2 * usual


def test_it_works_a_block_at_a_time(monkeypatch):
    events, run = [], blocks.Calibrator._observe
    monkeypatch.setattr(blocks.Calibrator, "_observe", lambda *a, **k: events.append(a[1]) or run(*a, **k))
    model = tiny("llama").train()
    convert(model, calibration=text(), exclude="lm_head", progress=lambda _, total: events.append(total))
    assert events == ["model.layers.0", *7 * [14], "model.layers.1", *7 * [14]]
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert not passes_left()


def test_it_shows_a_bar(capsys):
    convert(tiny("llama"), calibration=text(1), exclude="lm_head")
    assert "100%" in capsys.readouterr().err


def test_padding_is_left_out():
    model, (ids,) = tiny("qwen3_moe", torch.float32), text(1)
    mask = (torch.arange(32) < 20).expand_as(ids).long()
    results = [
        convert(
            copy.deepcopy(model), calibration={"input_ids": ids.where(mask == 1, pad), "attention_mask": mask}
        )
        for pad in (0, 100)
    ]
    torch.testing.assert_close(*(each.state_dict() for each in results), rtol=0, atol=0)


def test_an_expert_that_no_token_reached_is_rounded_to_nearest_and_reported():
    model = tiny("gpt_oss")
    model.model.layers[1].mlp.router.bias.data[2] = -1e4
    nearest = convert(copy.deepcopy(model), rotation=32).model.layers[1].mlp.experts
    with pytest.warns(
        UserWarning, match=r"rounded model.layers.1.mlp.experts.2 to nearest: no token reached"
    ):
        convert(model, rotation=32, calibration=text())
    assert list(model.conversion_report.uncalibrated) == ["model.layers.1.mlp.experts.2"]
    for name, bank in model.model.layers[1].mlp.experts.weights().items():
        same = (bank.data == nearest.held(name).data).all((1, 2))
        assert same.tolist() == [False, False, True, False]


def test_layers_with_nothing_to_go_on_are_rounded_to_nearest_and_reported():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.spare, self.dead, self.overflowing = (nn.Linear(32, 8) for _ in range(3))

        def forward(self, x):
            return self.dead(x * 0) + self.overflowing(x / 0)

    with pytest.warns(UserWarning, match="to nearest"):
        model = convert(Model(), calibration=torch.randn(64, 32))
    assert model.conversion_report.uncalibrated == {
        "spare": observers.UNREACHED,
        "overflowing": observers.NOT_FINITE,
    }
    assert all(layer.error < 0.15 for layer in model.conversion_report.converted)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"calibration": []}, ValueError, "too little calibration text: it has 0 tokens"),
        ({"calibration": torch.ones(2, 8, dtype=torch.long)}, ValueError, "has 16 tokens.* at least 64"),
        ({"calibration": "some text"}, TypeError, "calibration is of type str"),
        ({"calibration": ["some text"]}, TypeError, "tokenised first"),
        (
            {"calibration": [*text(), torch.tensor([[128]])]},
            ValueError,
            r"calibration\[4\] has the token id 128",
        ),
        (
            {"calibration": [*text(), {"input_ids": text()[0], "position_ids": text()[0].T}]},
            RuntimeError,
            "size",
        ),
        ({"calibration": text(), "rotation": 64}, ValueError, "rotation is 64"),
    ],
)
def test_bad_input_is_named_before_the_model_is_changed(options, error, message):
    model = tiny("llama")
    before = logits(model)
    with pytest.raises(error, match=message):
        convert(model, exclude="lm_head", **options)
    assert torch.equal(logits(model), before) and not passes_left()
