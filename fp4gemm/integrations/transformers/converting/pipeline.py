"""The steps of a conversion, and what the user is told of them."""

import time
from collections.abc import Iterator
from datetime import timedelta

import torch

from fp4gemm.integrations.transformers.converting.blockwise import Blockwise
from fp4gemm.integrations.transformers.converting.destination import Destination, Record, working_in
from fp4gemm.integrations.transformers.converting.plan import Plan
from fp4gemm.integrations.transformers.converting.quality import (
    DamagedShardError,
    Written,
    assess,
    reference_run,
)
from fp4gemm.integrations.transformers.converting.shards import Shard
from fp4gemm.integrations.transformers.converting.writing import (
    Say,
    calibration_batches,
    write_index_and_config,
    write_shards,
)
from fp4gemm.nn.conversion import ConvertedLayer

# What a tensor adds to the index and to config.json, at most.
_BYTES_TO_LIST_A_TENSOR = 500


def carry_out(plan: Plan, say: Say) -> None:
    options = plan.options
    with working_in(plan.out, plan.fingerprint(), options.overwrite) as destination:
        left = [each for each in plan.shards if each.file not in destination.records]
        small = sum(map(len, plan.side_files.values())) + _BYTES_TO_LIST_A_TENSOR * len(plan.source.outlines)
        destination.check_room(small + sum(each.expected_bytes(plan.placement) for each in left))
        if destination.records:
            say(f"carrying on: {len(destination.records)} of {len(plan.shards)} shards are finished")

        original, batches = Blockwise(plan.placement, plan.blocks, plan.device), None
        if (options.calibrate or options.self_calibrate) and any(each.layers for each in left):
            batches = calibration_batches(plan, original, destination, say)
        _show_progress(plan, destination, left, write_shards(plan, original, destination, left, batches), say)
        records = [destination.records[each.file] for each in plan.shards]
        write_index_and_config(plan, destination, any(each.smoothed for each in records))
        say(_report(plan, records))

        say("running the source and the result, to compare them")
        reference = reference_run(original, plan.tokenizer)
        checksums = {name: value for each in records for name, value in each.checksums.items()}
        try:
            verdict = assess(Written(destination.work, plan, checksums), *reference)
        except DamagedShardError as error:
            destination.forget(error.file)
            raise
        theirs = destination.put_in_place([each.file for each in plan.shards], plan.side_files)
    if copied := [name for name in plan.side_files if name not in theirs]:
        say(f"copied {', '.join(copied)}")
    if theirs:
        say(f"did not copy {', '.join(theirs)}, as {plan.out} has its own")
    before = sum(each.nbytes for each in plan.source.files.outlines.values()) / 1e6
    after = sum(each.bytes for each in records) / 1e6
    say(f"wrote {plan.out}: the model went from {before:,.1f} MB to {after:,.1f} MB ({after / before:.0%})")
    say(verdict)


def _show_progress(
    plan: Plan, destination: Destination, left: list[Shard], finished: Iterator[Shard], say: Say
) -> None:
    """A line for each shard, with the time left at the rate of the blocks so far."""
    total, began, done = len(plan.shards), time.monotonic(), 0
    work = sum(each.bytes_in_floats(plan.placement) for each in left if each.layers)
    for shard in finished:
        size, remaining = shard.bytes_in_floats(plan.placement), ""
        if shard.layers:
            done += size
            seconds = round((time.monotonic() - began) * (work - done) / done)
            remaining = f"  ({timedelta(seconds=seconds)} left)" if done < work else ""
        else:
            began = time.monotonic()
        count = f"{len(destination.records):{len(str(total))}}/{total}"
        say(f"[{count}] {destination.records[shard.file].bytes / 1e6:8.1f} MB  {shard.title}{remaining}")


def _report(plan: Plan, records: list[Record]) -> str:
    report = plan.empty_report()
    for record in records:
        report.converted += [ConvertedLayer(name, *sizes, torch.nan) for name, sizes in record.sizes.items()]
        report.uncalibrated |= record.uncalibrated
    lines = [str(report)]
    if plan.options.smooth:
        count = sum(name in plan.layers for each in records for name in each.smoothed)
        lines.append(f"smoothed the inputs of {count} of {len(plan.layers)} layers")
    if unused := plan.placement.unused:
        lines.append(f"kept {len(unused)} tensors that the model's class does not use, such as {min(unused)}")
    return "\n".join(lines)
