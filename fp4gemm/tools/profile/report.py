"""Profiles as text: one call's, and two side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fp4gemm.sim import COMPUTE_UNITS
from fp4gemm.tools.profile.launches import CallProfile, InstructionTime, LaunchProfile, Stall

_WIDEST_TEXT = 110
_CALLERS_SHOWN = 2
_LEAST_US = 0.005  # what rounds to nothing


def printable(text: str, width: int = _WIDEST_TEXT) -> str:
    """Source and names are somebody's text, which must not steer the terminal."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return text if len(text) <= width else text[: width - 3] + "..."


def call_lines(title: str, call: CallProfile, top: int) -> Iterator[str]:
    yield printable(title, 1000)
    yield f"estimate: {call.us:.2f} us ({call.error})"
    for launch in call.launches:
        yield f"\n{printable(launch.name)}: {launch.estimate}"
        yield from (f"  {name:10} {value}" for name, value in _facts(launch).items())
        yield from _longest_stalls(launch, top)


def _longest_stalls(launch: LaunchProfile, top: int) -> Iterator[str]:
    def figures(us: float) -> str:
        return f"{us:8.2f} {us / launch.estimate.us:4.0%}"

    shown = [stall for stall in launch.stalls[:top] if stall.us >= _LEAST_US]
    if shown:
        yield "  stalls, in us:"
    for stall in shown:
        yield from _stall_lines(stall, figures(stall.us))
    rest = launch.stalls[len(shown) :]
    if shown and (us := sum(stall.us for stall in rest)) >= _LEAST_US:
        yield f"  {figures(us)}  at the other places"


def _facts(launch: LaunchProfile) -> dict[str, str]:
    held, occupancy, roofline = launch.resources, launch.occupancy, launch.roofline
    matrix = f" of {roofline.peak_tflop_per_s:,.0f}" * bool(roofline.flops)
    return {
        "grid": f"{held.workgroups:,} workgroups of {held.waves_per_workgroup} waves, "
        f"on {occupancy.units_used} of {COMPUTE_UNITS} compute units",
        "resources": f"{held.vgprs} VGPRs, {held.sgprs} SGPRs, {held.spills} spills, "
        f"{held.lds_bytes:,} bytes of LDS",
        "occupancy": f"waves per SIMD: {occupancy.waves_per_simd:g}, limited by {occupancy.limited_by}",
        "roofline": f"{roofline.tb_per_s:.2f} of {roofline.peak_tb_per_s:g} TB/s, "
        f"{roofline.tflop_per_s:,.0f}{matrix} TFLOP/s; at the peak, {roofline.least_us:.2f} us",
        "time, us": ", ".join(f"{name} {us:.2f}" for name, us in _parts(launch).items() if us >= _LEAST_US),
    }


def _parts(launch: LaunchProfile) -> dict[str, float]:
    """They add up to the estimate."""
    return {"stalls": sum(stall.us for stall in launch.stalls), **launch.other_us}


def _stall_lines(stall: Stall, figures: str) -> Iterator[str]:
    indent = " " * (len(figures) + 4)
    yield f"  {figures}  {_where(stall.at)}"
    yield f"{indent}at `{stall.at.text}`, {stall.times} x, for {stall.waits_for} ({stall.cause})"
    if stall.awaited:
        yield f"{indent}of `{stall.awaited.text.split()[0]}` from {_where(stall.awaited)}"


def _where(instruction: InstructionTime) -> str:
    place = instruction.place
    if place is None:
        return f"{instruction.address:#x}"
    callers = "".join(f" < {caller}" for caller in place.callers[:_CALLERS_SHOWN])
    return printable(f"{place}{callers}  {place.text}")


def comparison_lines(
    title: str, names: Sequence[str], calls: Sequence[CallProfile], top: int
) -> Iterator[str]:
    first, second = calls
    width = max(12, *(len(printable(name)) for name in names))
    row = f"  {{:22}}  {{:>{width}}}  {{:>{width}}}  {{:>7}}".format
    change = f"{second.us / first.us - 1:+.1%}"
    yield f"{title}\nestimates: {first.us:.2f} and {second.us:.2f} us, {change} ({first.error})"
    for pair in _paired(first.launches, second.launches):
        yield "\n" + " and ".join(dict.fromkeys(printable(each.name) for each in pair if each))
        yield row("", *map(printable, names), "change")
        before, after = (_figures(each) if each else {} for each in pair)
        for name in before | after:
            old, new = before.get(name), after.get(name)
            if (old or 0) >= _LEAST_US or (new or 0) >= _LEAST_US or name == "spills":
                change = (
                    ""
                    if old is None or new is None or _number(old) == _number(new)
                    else _number(new - old, "+")
                )
                yield row(name, _number(old), _number(new), change).rstrip()
        yield from _changed_stalls(pair, top)


def _paired(
    first: list[LaunchProfile], second: list[LaunchProfile]
) -> list[tuple[LaunchProfile | None, ...]]:
    """Launches of one name go together. The others go in order."""
    others, pairs = list(second), list[tuple[LaunchProfile | None, ...]]()
    unmatched = []
    for launch in first:
        if (at := next((at for at, other in enumerate(others) if other.name == launch.name), None)) is None:
            unmatched.append(launch)
        else:
            pairs.append((launch, others.pop(at)))
    return pairs + list(zip_longest(unmatched, others))


def _figures(launch: LaunchProfile) -> dict[str, float]:
    held = launch.resources
    return {
        "estimate, us": launch.estimate.us,
        **{f"  {name}": us for name, us in _parts(launch).items()},
        "workgroups": held.workgroups,
        "VGPRs": held.vgprs,
        "SGPRs": held.sgprs,
        "spills": held.spills,
        "LDS bytes": held.lds_bytes,
        "waves per SIMD": launch.occupancy.waves_per_simd,
        "TB/s": launch.roofline.tb_per_s,
        "TFLOP/s": round(launch.roofline.tflop_per_s),
    }


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign},}" if isinstance(value, int) else f"{value:{sign}.2f}"


def _changed_stalls(pair: Sequence[LaunchProfile | None], top: int) -> Iterator[str]:
    """An edit moves line numbers, so stalls are matched by their line's text."""
    times: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    examples: dict[tuple[str, str], Stall] = {}
    for side, launch in enumerate(pair):
        for stall in reversed(launch.stalls) if launch else ():
            key = stall.at.place.text if stall.at.place else f"{stall.at.address}", stall.waits_for
            times[key][side] += stall.us
            examples[key] = stall
    changes = {key: abs(new - old) for key, (old, new) in times.items() if abs(new - old) >= _LEAST_US}
    yield "  stalls that changed, in us:" if changes else "  no stall changed"
    for key in sorted(changes, key=lambda key: -changes[key])[:top]:
        old, new = times[key]
        yield from _stall_lines(examples[key], f"{old:8.2f} {new:7.2f} {new - old:+7.2f}")
