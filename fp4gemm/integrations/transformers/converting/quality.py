"""Reads the written files back, runs them beside the source, and says how far apart the two are."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.integrations.transformers.checking import sample_inputs
from fp4gemm.integrations.transformers.checkpoints.configs import read_config
from fp4gemm.integrations.transformers.checkpoints.reading import Reader
from fp4gemm.integrations.transformers.checkpoints.schemes import read_scheme
from fp4gemm.integrations.transformers.converting.blockwise import Blockwise, empty_model
from fp4gemm.integrations.transformers.converting.placement import Placement
from fp4gemm.integrations.transformers.converting.plan import Plan
from fp4gemm.integrations.transformers.converting.source import Source, TensorFiles
from fp4gemm.integrations.transformers.converting.tokens import held_out_tokens
from fp4gemm.nn.calibration.wide_products import Float32OnCpu
from fp4gemm.nn.float_layers import counterpart, put_in_place, weight_names


@dataclass(frozen=True)
class Quality:
    """`kl` is the mean of KL(source || result) over the tokens, in nats."""

    kl: float
    agreement: float
    tokens: int


class DamagedShardError(ValueError):
    def __init__(self, file: str, layer: str) -> None:
        super().__init__(f"{layer} does not load as it was saved, so OUT was not changed. Run this again")
        self.file = file


def checksum(weights: Iterable[MXFP4Tensor]) -> int:
    total = 0
    for part in (part for weight in weights for part in weight.to_packed()):
        total = zlib.crc32(part.cpu().contiguous().numpy().data, total)
    return total


def compare_logits(source: Tensor, result: Tensor) -> Quality:
    source, result = source.flatten(0, -2), result.flatten(0, -2)
    total = 0.0
    for theirs, ours in zip(source.split(64), result.split(64), strict=True):
        theirs, ours = theirs.float().log_softmax(-1), ours.float().log_softmax(-1)
        # A token that both models rule out has -inf twice.
        total += (theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0).sum().item()
    agreement = (source.argmax(-1) == result.argmax(-1)).float().mean().item()
    return Quality(total / len(source), agreement, len(source))


class Written(Blockwise):
    """The result, through the reader that `load` uses and on the kernels that its config asks for."""

    def __init__(self, folder: Path, plan: Plan, checksums: Mapping[str, int]) -> None:
        (config, quantization), shards = read_config(folder), plan.shards
        self.scheme, self.files = read_scheme(quantization, None, None), TensorFiles(folder)
        self.unchecked, self._checksums = {each.title for each in shards if each.layers}, checksums
        self._shards = {each.title: each for each in shards if each.layers}
        self._floats: dict[str, nn.Module] = {}
        model = empty_model(config, plan.source.dtype)
        floats = (key for key, each in self.files.outlines.items() if each.dtype != torch.uint8)
        kept = {key for each in shards for key in each.kept} | (plan.source.outlines.keys() & floats)
        replaced = (plan.placement.routes[key].target for each in shards for key in each.converted)
        supplied = {key for target in replaced for key in plan.placement.groups[str(target)].targets}
        placement = Placement(model, Source(self.files, plan.source.dtype, only=kept), supplied)
        super().__init__(placement, plan.blocks, plan.device)

    def bring(self, block: str) -> None:
        super().bring(block)
        if (shard := self._shards.get(block)) is None:
            return
        tensors = self.files.read(key for key, file in self.files.file_of.items() if file == shard.file)
        supplies = Reader(self.model, self.placement.conversions, self.scheme, tensors).supplies
        for key, supply in supplies.items():
            if supply.settings is None:
                self._set(key, supply.read()[0].to(self.device, self._get(key).dtype))
        for name in shard.layers:
            layer = self.model.get_submodule(name)
            found = [supplies.get(f"{name}.{each}") for each in weight_names(layer)]
            if not all(each and each.settings for each in found):
                raise ValueError(f"the result does not load, so OUT was not changed: it lacks {name}")
            settings: Any = supplies[f"{name}.{weight_names(layer)[0]}"].settings
            packed = [
                MXFP4Tensor.from_packed(*each.read(), rotation=settings.rotation) for each in found if each
            ]
            if checksum(packed) != self._checksums[name]:
                raise DamagedShardError(shard.file, name)
            self._floats[name] = layer
            packed = [each.to(self.device) for each in packed]
            put_in_place(self.model, [name], counterpart(layer, packed, *settings.activations))
        self.unchecked.discard(block)

    def release(self, block: str) -> None:
        for name in self._shards[block].layers if block in self._shards else ():
            if name in self._floats:
                self.model.set_submodule(name, self._floats.pop(name))
        super().release(block)

    def check_the_rest(self) -> None:
        """Blocks that the input did not reach, such as a vision tower's."""
        for block in sorted(self.unchecked):
            with self.visit(block):
                pass


def reference_run(original: Blockwise, tokenizer: Any) -> tuple[dict[str, Any], str, Tensor | str]:
    """The inputs, what they are if they are tokens, and the source's output or else why it has none."""
    model, described = original.model, ""
    try:
        if model.main_input_name == "input_ids" and model.get_output_embeddings() is not None:
            ids, described = held_out_tokens(model, tokenizer)
            inputs = {"input_ids": ids} | (
                {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
            )
        else:
            inputs = sample_inputs(model)
        inputs = {key: each.to(original.device) for key, each in inputs.items()}
        output = output_of(original, inputs)
    except (torch.OutOfMemoryError, OSError):
        raise
    except Exception as error:  # only transformers' code has run, on inputs that may not suit this model
        return {}, "", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return inputs, described, "its output has NaN" if output.isnan().any() else output


def output_of(model: Blockwise, inputs: dict[str, Any]) -> Tensor:
    # A cache would keep every block's keys and values.
    no_cache = {"use_cache": False} if hasattr(model.model.config.get_text_config(), "use_cache") else {}
    with Float32OnCpu():
        return model(**inputs, **no_cache, return_dict=True)[0]


def assess(written: Written, inputs: dict[str, Any], described: str, expected: Tensor | str) -> str:
    """Raises unless the result loads as it was saved, and runs wherever the source does."""
    if isinstance(expected, str):
        written.check_the_rest()
        return f"the result loads. It was not run, as the source fails on our sample input too: {expected}"
    output = output_of(written, inputs)
    written.check_the_rest()
    if output.isnan().any():
        raise ValueError("the result does not run, so OUT was not changed: its output has NaN")
    if not described:
        error = (output.float() - expected.float()).norm() / expected.float().norm()
        return f"the result loads and runs. On a sample input, its output is {error:.1%} from the source's"
    found = compare_logits(expected, output)
    return (
        f"the result loads and runs. On {found.tokens:,} {described}:\n"
        f"  KL divergence from the source  {found.kl:.4f}  (lower is better)\n"
        f"  same top token                 {found.agreement:.1%}"
    )
