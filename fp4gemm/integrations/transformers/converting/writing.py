"""Rounds and writes the shards that are not yet finished, and then what describes them."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fp4gemm.files import write_atomically
from fp4gemm.format.rounding import NAN_SCALE
from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.integrations.transformers.checkpoints.describing import (
    config_entries,
    dense_names,
    guard_tensors,
)
from fp4gemm.integrations.transformers.checkpoints.folders import CONFIG, INDEX, read_json
from fp4gemm.integrations.transformers.converting.blockwise import Blockwise
from fp4gemm.integrations.transformers.converting.destination import Destination, Record
from fp4gemm.integrations.transformers.converting.plan import USE_A_FILE, Plan
from fp4gemm.integrations.transformers.converting.quality import checksum
from fp4gemm.integrations.transformers.converting.shards import Shard, stored_layers
from fp4gemm.integrations.transformers.converting.source import outlines_in
from fp4gemm.nn.calibration.batches import Batch, read_batches
from fp4gemm.nn.calibration.blocks import Calibrator, Rounded
from fp4gemm.nn.calibration.options import SelfCalibration
from fp4gemm.nn.calibration.sampling import sample_text
from fp4gemm.nn.float_layers import weights_of

Say = Callable[[str], object]
_SAMPLES = "samples"


def calibration_batches(plan: Plan, original: Blockwise, destination: Destination, say: Say) -> list[Batch]:
    windows = _samples(plan, original, destination, say) if plan.windows is None else plan.windows
    batches = read_batches(windows, plan.model, list(plan.layers))
    say(f"calibrating on {sum(map(Tensor.numel, windows)):,} tokens of {plan.options.calibrate or 'its own'}")
    return batches


def _samples(plan: Plan, original: Blockwise, destination: Destination, say: Say) -> list[Tensor]:
    """They are kept with the work, so that a run which carries on need not draw them again."""
    path = destination.work / _SAMPLES
    if not path.is_file():
        request = SelfCalibration(plan.options.calibration_tokens, plan.options.seed)
        say(f"sampling {request.tokens:,} tokens from {plan.name}")
        try:
            with original.whole():
                samples = sample_text(plan.model, request, lambda count: say(f"  {count:,} so far"))
        except torch.OutOfMemoryError:
            raise ValueError(f"{plan.name} is too large to sample from; {USE_A_FILE}") from None
        write_atomically(path, save({str(index): each.clone() for index, each in enumerate(samples)}))
    stored = load_file(path)
    return [stored[str(index)].clone() for index in range(len(stored))]


def write_shards(
    plan: Plan,
    original: Blockwise,
    destination: Destination,
    shards: list[Shard],
    batches: list[Batch] | None,
) -> Iterator[Shard]:
    """Yields each when it is finished. With no batches, it rounds to nearest."""
    for shard in shards:
        if not shard.layers:
            destination.write(shard.file, _kept(plan, shard), Record())
            yield shard
    converting = {each.title: each for each in shards if each.layers}
    calibrator = Calibrator(
        plan.model,
        plan.setting.rounding,
        plan.setting.rotation,
        smooth=plan.options.smooth,
        fixed=_fixed(plan),
    )
    if batches is None:
        blocks = _rounded_to_nearest(plan, original, converting)
    else:
        layers = [name for each in converting.values() for name in each.layers]
        blocks = calibrator.blocks(layers, batches, original.visit, plan.blocks)
    with closing(blocks):
        for block, rounded in blocks:
            _write_block(plan, destination, converting[block], rounded, calibrator)
            yield converting[block]


def _fixed(plan: Plan) -> set[str]:
    """Floats that smoothing must not change, as they are not stored one to a key."""
    placement = plan.placement
    converted = {key for each in plan.shards for key in each.converted}
    indirect = (
        key
        for key, group in placement.groups.items()
        if not placement.is_direct(group) and group.stored[0] not in converted
    )
    return {*indirect, *placement.twins, *placement.twins.values(), *placement.missing}


def _rounded_to_nearest(
    plan: Plan, original: Blockwise, shards: dict[str, Shard]
) -> Generator[tuple[str, Rounded], None, None]:
    def rounded(name: str) -> tuple[str, list[MXFP4Tensor]]:
        weights = weights_of(plan.model.get_submodule(name))
        return name, [quantize(each, rotation=plan.setting.rotation) for each in weights]

    for block, shard in shards.items():
        with original.visit(block):
            yield block, map(rounded, shard.layers)


def _write_block(
    plan: Plan, destination: Destination, shard: Shard, rounded: Rounded, calibrator: Calibrator
) -> None:
    layers, record = {name: [each.to("cpu") for each in weights] for name, weights in rounded}, Record()
    for name, packed in layers.items():
        if any(each.scales.max() == NAN_SCALE for each in packed):
            raise ValueError(f"cannot convert {plan.name}: {name} has weights that are not finite")
        floats = weights_of(plan.model.get_submodule(name))
        record.sizes[name] = sum(each.nbytes for each in floats), sum(each.nbytes for each in packed)
        record.checksums[name] = checksum(packed)
    record.uncalibrated, calibrator.uncalibrated = calibrator.uncalibrated, {}
    record.smoothed, calibrator.smoothed = calibrator.smoothed, {}
    tensors = stored_layers(plan.placement, plan.format, plan.setting, layers)
    tensors |= _kept(plan, shard, changed={*record.smoothed, *record.smoothed.values()})
    earlier = (destination.records[each.file] for each in plan.shards[: plan.shards.index(shard)])
    is_first_smoothed = bool(record.smoothed) and not any(each.smoothed for each in earlier)
    destination.write(shard.file, tensors | guard_tensors(is_first_smoothed), record)


def _kept(plan: Plan, shard: Shard, changed: Collection[str] = ()) -> dict[str, Tensor]:
    """The source's own values, but for the modules that smoothing has changed."""
    tensors = {key: each.cpu().contiguous() for key, each in plan.source.read(shard.kept, plan.device)}
    for key, stored in tensors.items():
        name, _, leaf = (target := plan.placement.routes[key].target or "").rpartition(".")
        if (
            name in changed
            and leaf in ("weight", "bias")
            and plan.placement.is_direct(plan.placement.groups[target])
        ):
            values = plan.model.get_parameter(target).detach()
            tensors[key] = values.to("cpu", torch.promote_types(stored.dtype, values.dtype)).contiguous()
    return tensors


def write_index_and_config(plan: Plan, destination: Destination, smoothed: bool) -> None:
    """The config is the source's, with only what says how the model is quantised."""
    file_of, on_disk = {}, {}
    for shard in plan.shards:
        for key, outline in outlines_in(destination.work / shard.file).items():
            file_of[key], on_disk[key] = shard.file, outline
    on_disk, size = dict(sorted(on_disk.items())), sum(each.nbytes for each in on_disk.values())
    destination.write_json(
        INDEX, {"metadata": {"total_size": size}, "weight_map": dict(sorted(file_of.items()))}
    )

    matrices = (key.removesuffix(".weight_scale") for key in on_disk if key.endswith(".weight_scale"))
    # A tied head is not stored, and engines know it by the name that it would have.
    tied = {
        key: torch.empty(1, 1, device="meta") for key in plan.placement.twins if key.endswith("head.weight")
    }
    dense = dense_names(plan.model, plan.layers, on_disk, revert_weight_conversion(plan.model, tied))
    config = read_json(plan.folder / CONFIG)
    for entries in (config, config.get("text_config")):
        if isinstance(entries, dict):
            entries.pop("quantization_config", None)
    config |= config_entries(
        plan.format, plan.model, plan.layers, dict.fromkeys(matrices, plan.setting), dense, smoothed
    )
    destination.write_json(CONFIG, config)
