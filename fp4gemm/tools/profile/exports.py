"""Profiles for other programs: JSON, annotated assembly, and a timeline that Perfetto opens."""

from collections.abc import Iterator, Mapping
from typing import Any

from fp4gemm.routing.table.format import sizes_of
from fp4gemm.sim.clock.timeline import WORK, Span
from fp4gemm.tools.profile.launches import CallProfile, InstructionTime, LaunchProfile
from fp4gemm.tools.profile.report import printable

Event = dict[str, Any]
_RESOURCES = "vgprs", "sgprs", "spills", "scratch_bytes", "lds_bytes", "workgroups", "waves_per_workgroup"
_MOST_SLOTS_DRAWN = 8


def call_record(call: CallProfile) -> dict[str, Any]:
    return {
        "shape": sizes_of(call.problem),
        "estimated_us": call.us,
        "error": call.error._asdict(),
        "launches": [_launch_record(launch) for launch in call.launches],
    }


def _launch_record(launch: LaunchProfile) -> dict[str, Any]:
    return {
        "kernel": launch.name,
        "grid": launch.grid,
        **{name: getattr(launch.resources, name) for name in _RESOURCES},
        "occupancy": launch.occupancy._asdict(),
        "estimated_us": launch.estimate.us,
        "causes": launch.estimate.causes,
        "roofline": launch.roofline._asdict(),
        "stalls": [
            stall._asdict()
            | {"at": _instruction_record(stall.at), "awaited": _instruction_record(stall.awaited)}
            for stall in launch.stalls
        ],
        "other_us": launch.other_us,
    }


def _instruction_record(instruction: InstructionTime | None) -> dict[str, Any] | None:
    if instruction is None:
        return None
    source = instruction.place and instruction.place._asdict()
    return {"address": instruction.address, "instruction": instruction.text, "source": source}


def assembly_lines(title: str, call: CallProfile) -> Iterator[str]:
    for launch in call.launches:
        yield f"; {printable(title)}, {printable(launch.name, 1000)}: {launch.estimate}"
        yield "; Estimated for the workgroups that follow each other in the place that finishes last."
        yield "; stall us  work us    times  address"
        place = None
        for each in launch.instructions:
            if each.place and each.place != place:
                yield printable(f"; {each.place}  {each.place.text}", 1000)
            place = each.place
            stall, work = (f"{us:.3f}" if us >= 5e-4 else "" for us in (each.stall_us, each.work_us))
            yield f"{stall:>10} {work:>8} {each.visits or '':>8} {each.address:8x}  {each.text}"
        yield ""


def timeline(calls: Mapping[str, CallProfile]) -> dict[str, Any]:
    """In Chrome's trace event format. Each call is a process, and all start at 0, to be compared by eye."""
    events = [
        {"pid": process, **event}
        for process, (title, call) in enumerate(calls.items(), 1)
        for event in _call_events(title, call)
    ]
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _call_events(title: str, call: CallProfile) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{title}, estimated"}}
    threads, start_us = {1: "launches"}, 0.0
    for launch in call.launches:
        causes = {f"{cause}, us": round(us, 3) for cause, us in launch.estimate.causes.items()}
        yield _slice(1, launch.name, start_us, start_us + launch.estimate.us, causes)
        waves_us = start_us + launch.other_us["launch"]
        slots = list(dict.fromkeys(visit.slot for visit in launch.visits))[:_MOST_SLOTS_DRAWN]
        changes: list[tuple[float, int]] = []
        for visit in launch.visits:
            changes += [
                (ns, step) for times in visit.transfers for ns, step in zip(times, (1, -1), strict=True)
            ]
            if visit.slot in slots:
                thread = 2 + slots.index(visit.slot)
                threads[thread] = f"workgroup slot {thread - 1}"
                yield from (_span_slice(thread, waves_us, span, launch) for span in _work_joined(visit.spans))
        in_flight = 0
        for ns, step in sorted(changes):
            in_flight += step
            yield {
                "ph": "C",
                "name": "accesses",
                "ts": _on_a_ns(waves_us + ns / 1e3),
                "args": {"in flight": in_flight},
            }
        start_us += launch.estimate.us
    for thread, name in threads.items():
        yield {"ph": "M", "tid": thread, "name": "thread_name", "args": {"name": name}}


def _work_joined(spans: list[Span]) -> list[Span]:
    """Every access ends a span of work, and between two waits one is enough."""
    joined: list[Span] = []
    for span in spans:
        span = span._replace(activity=WORK) if span.activity == "code fetch" else span
        if joined and joined[-1].activity == span.activity == WORK:
            joined[-1] = joined[-1]._replace(ns=span.start_ns + span.ns - joined[-1].start_ns)
        else:
            joined.append(span)
    return joined


def _span_slice(thread: int, origin_us: float, span: Span, launch: LaunchProfile) -> Event:
    first = launch.instructions[span.positions[0]]
    details = {"instruction": first.text, "source": first.place and f"{first.place}  {first.place.text}"}
    name = WORK
    if span.activity != WORK:
        name = f"wait for {span.activity} at {first.place or hex(first.address)}"
        details["cause"] = span.cause
    if span.awaited is not None:
        awaited = launch.instructions[span.awaited]
        details["awaited"] = f"{awaited.text} at {awaited.place or hex(awaited.address)}"
    return _slice(
        thread, name, origin_us + span.start_ns / 1e3, origin_us + (span.start_ns + span.ns) / 1e3, details
    )


def _slice(thread: int, name: str, start_us: float, end_us: float, details: Mapping[str, Any]) -> Event:
    start_us, end_us = _on_a_ns(start_us), _on_a_ns(end_us)
    return {
        "ph": "X",
        "tid": thread,
        "name": name,
        "ts": start_us,
        "dur": _on_a_ns(end_us - start_us),
        "args": details,
    }


def _on_a_ns(us: float) -> float:
    """Perfetto counts whole nanoseconds, and drops a slice that its rounding makes overlap the last."""
    return round(us, 3)
