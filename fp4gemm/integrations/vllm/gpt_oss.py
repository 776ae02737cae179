"""GPT-OSS checkpoints that hold experts one by one, which vLLM's loader would miss or misplace."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

Weights = Iterable[tuple[str, Tensor]]
# Static FP8 scales, which a8w4 does not use. This loader would write them straight into a parameter.
INPUT_SCALE_KEY = re.compile(r"\.experts\..*input_scale$")
_EXPERT_TENSOR = re.compile(
    r"(?P<layer>.*\.experts)\.(?P<expert>\d+)\.(?P<projection>\w+_proj)\.(?P<part>\w+)"
)


def join_gate_and_up(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """compressed-tensors holds `gate_proj` and `up_proj` apart. vLLM takes their rows in turn, as one."""
    halves = defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in weights:
        if not (found := _EXPERT_TENSOR.fullmatch(name)):
            yield name, tensor
            continue
        layer, expert, projection, part = found.groups()
        name = f"{layer}.{expert}.{'w2' if projection == 'down_proj' else 'w13'}_{part}"
        if projection not in ("gate_proj", "up_proj"):
            yield name, tensor
            continue
        halves[name][projection] = tensor
        if len(halves[name]) == 2:
            both = halves.pop(name)
            yield name, torch.stack([both["gate_proj"], both["up_proj"]], 1).flatten(0, 1)
    if halves:
        raise ValueError(f"the checkpoint has only one of gate_proj and up_proj for {next(iter(halves))}")


def stack_experts(weights: Weights, experts: int) -> Iterator[tuple[str, Tensor]]:
    """Quark's, for expert parallel: vLLM picks a rank's experts only out of a whole bank."""
    banks = defaultdict[str, dict[int, Tensor]](dict)
    for name, tensor in weights:
        if not (found := _EXPERT_TENSOR.fullmatch(name)):
            yield name, tensor
            continue
        name = "{layer}.{projection}.{part}".format_map(found.groupdict())
        banks[name][int(found["expert"])] = tensor
        if len(banks[name]) == experts:
            bank = banks.pop(name)
            yield name, torch.stack([bank[expert] for expert in range(experts)])
    if banks:
        raise ValueError(f"the checkpoint lacks some experts of {next(iter(banks))}")
