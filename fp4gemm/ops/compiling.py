"""Makes many first calls, while their kernels compile on every core.

The compilers run on threads, as they release the GIL. So this works in any process, a server's daemon
included. Every launch is made by the caller's thread, on its stream.
"""

import contextlib
import gc
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from fp4gemm.target import has_triton

COMPILER_JOBS = min(os.cpu_count() or 1, 16)


class FirstCall(NamedTuple):
    # None if the kernels compile when they are launched.
    precompile: Callable[[], object] | None
    run: Callable[[], object]


class _StillCompilingError(Exception):
    def __init__(self, kernel: Future[Any]) -> None:
        self.kernel = kernel


def make_first_calls(calls: Sequence[FirstCall], on_done: Callable[[], object]) -> None:
    threads = ThreadPoolExecutor(COMPILER_JOBS, "fp4gemm-compiler")
    deferring = has_triton() and not all(call.precompile for call in calls)
    waiting: dict[Future[Any], list[FirstCall]] = {}

    def attempt(call: FirstCall) -> None:
        try:
            call.run()
        except _StillCompilingError as unready:
            waiting.setdefault(unready.kernel, []).append(call)
        else:
            on_done()

    try:
        with _deferring_triton(threads) if deferring else contextlib.nullcontext():
            # A server's ranks share the disk cache. In different orders, they share the work too.
            for call in random.Random(os.getpid()).sample(calls, len(calls)):
                if call.precompile:
                    waiting[threads.submit(call.precompile)] = [call]
                else:
                    attempt(call)
            while waiting:
                for kernel in wait(waiting, return_when=FIRST_COMPLETED).done:
                    kernel.result()
                    for call in waiting.pop(kernel):
                        attempt(call)
    finally:
        threads.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _deferring_triton(threads: Executor) -> Iterator[None]:
    """On this thread, the launch of a new Triton kernel hands it to `threads` and ends the call.

    Skipping just that launch would not do: the call's later kernels would read scratch that nothing wrote.
    """
    from triton.runtime._async_compile import AsyncCompileMode, active_mode

    class Deferring(AsyncCompileMode):
        def submit(self, key: str, compile_kernel: Any, remember: Callable[[Any], None], *rest: Any) -> Any:
            kernel = super().submit(key, compile_kernel, remember, *rest).future
            if not kernel.done():
                raise _StillCompilingError(kernel)
            remember(kernel.result())
            return kernel.result()

    # The mode's own exit waits for every kernel even after an error, and then stays active.
    token = active_mode.set(Deferring(threads))
    # Before Python 3.11.8, a collection during `ast.parse` lets another thread's parse corrupt it.
    if pauses_gc := sys.version_info < (3, 11, 8) and gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        active_mode.reset(token)
        if pauses_gc:
            gc.enable()
