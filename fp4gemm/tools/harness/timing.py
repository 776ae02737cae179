"""Times one call on a GPU as the leaderboards do: cold cache, host time hidden, two events round it."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

REPEATS = 32
# Long enough that a heavy kernel starts at full clocks, as it does between a leaderboard's repeats.
PAUSE_US = 1500.0
_CYCLES_PER_US = 2000


def time_cold(fn: Callable[[], object], repeats: int = REPEATS, *, pause_us: float = PAUSE_US) -> float:
    """The median time of `fn` on the current GPU, in microseconds.

    Before each repeat the GPU idles for at least `pause_us` and then overwrites its cache, while the host
    queues the call. A repeat counts if it was all queued before the GPU reached it. If few were, the pause
    grows; only a call that itself waits for the GPU ends up timed with its host work.

    On an H100 a call's time depends on the number of launches before it, modulo 4. One more launch before
    every second repeat visits the four cases evenly in each 8 repeats, however many launches `fn` makes.
    """
    if repeats < 1:
        raise ValueError(f"repeats is {repeats}; it must be at least 1")
    fn()
    began = time.perf_counter()
    fn()
    pause_us = max(pause_us, min(1.5e6 * (time.perf_counter() - began), 20_000))
    for growth in (1, 4, 16):
        queued = []
        for repeat in range(repeats):
            if repeat % 2:
                torch.cuda._sleep(1)
            queued.append(_queue_repeat(fn, pause_us * growth))
        torch.cuda.synchronize()
        counted = [events for events in queued if events[2]]
        if 2 * len(counted) > repeats:
            break
    return statistics.median(start.elapsed_time(end) * 1e3 for start, end, _ in counted or queued)


def time_launches(fn: Callable[[], object], repeats: int = 9) -> list[dict[str, Any]]:
    """Each launch of a cold call: its kernel, and its median start and length in microseconds.

    The profiler stays attached to the process and slows later launches, so call this after all timing.
    """
    fn()
    _cache_filler(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            _queue_repeat(fn, PAUSE_US)
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    calls: list[list[Any]] = []
    for event in sorted(events, key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            calls.append([])
        elif calls:
            calls[-1].append(event)
    # The profiler may drop an event. Each call's first one is the overwriting of the cache.
    whole = [call[1:] for call in calls if len(call) == max(map(len, calls))]
    return [
        {
            "kernel": launch.name,
            "start_us": statistics.median(c[i].time_range.start - c[0].time_range.start for c in whole),
            "us": statistics.median(c[i].time_range.elapsed_us() for c in whole),
        }
        for i, launch in enumerate(whole[0] if whole else ())
    ]


def _queue_repeat(fn: Callable[[], object], pause_us: float) -> tuple[Any, Any, bool]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    filler = _cache_filler(torch.cuda.current_device())
    torch.cuda._sleep(int(pause_us * _CYCLES_PER_US))
    filler.zero_()
    start.record()
    fn()
    end.record()
    return start, end, not start.query()


@functools.cache
def _cache_filler(device: int) -> torch.Tensor:
    # AMD's chips have 256 MB of Infinity Cache behind L2.
    size = 1 << 30 if torch.version.hip else 1 << 28
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))
