"""Worker processes, so that kernels compile in parallel and one that crashes or hangs takes only itself."""

import contextlib
import multiprocessing
import os
import queue
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from fp4gemm.ops.compiling import COMPILER_JOBS
from fp4gemm.tools.harness.cases import WrongResultError

Job = TypeVar("Job")
START_SECONDS = 120.0
# Each worker holds a GPU context and a shape's operands.
DEFAULT_JOBS = COMPILER_JOBS


class CallFailedError(Exception):
    """`kind` is "wrong", "error", "crash" or "hang"."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Worker:
    """Runs module-level functions in a process of its own, which is replaced when it is lost."""

    def __init__(self, setup: Callable[[], object] | None = None) -> None:
        self._setup = setup
        self._process: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        if self._process is None:
            self._start()
        process = self._process
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(timeout):
                self.close()
                raise CallFailedError("hang", f"no result in {timeout:g} s")
            kind, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            process.join(5)
            code = process.exitcode
            self.close()
            ending = f"by {signal.Signals(-code).name}" if code and code < 0 else f"with status {code}"
            raise CallFailedError("crash", f"its process ended {ending}") from None
        if kind == "crash":
            self.close()
        if kind != "done":
            raise CallFailedError(kind, value)
        return value

    @property
    def alive(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join()

    def _start(self) -> None:
        # Forking from a server that has imported torch, and touched no GPU, makes a restart quick.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "triton"])
        self._pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end,), daemon=True)
        process.start()
        self._process = process
        far_end.close()
        self.call(_get_ready, self._setup, timeout=START_SECONDS)


class WorkerPool:
    """Workers start when they are first needed, and stay until `close`."""

    def __init__(self, size: int, setup: Callable[[], object] | None = None) -> None:
        self._crew = [Worker(setup) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._crew:
            self._idle.put(worker)

    def run(
        self, function: Callable[[Job], object], jobs: Sequence[Job], timeout: float
    ) -> Iterator[tuple[Job, CallFailedError | None]]:
        """Each job as it ends, with its failure if it had one."""
        return ((job, failure) for job, _, failure in self.results(function, jobs, timeout))

    def results(
        self, function: Callable[[Job], object], jobs: Sequence[Job], timeout: float
    ) -> Iterator[tuple[Job, Any, CallFailedError | None]]:
        """The same, with what the function returned."""

        def attempt(job: Job) -> tuple[Job, Any, CallFailedError | None]:
            worker = self._idle.get()
            try:
                return job, worker.call(function, job, timeout=timeout), None
            except CallFailedError as failure:
                return job, None, failure
            finally:
                self._idle.put(worker)

        threads = ThreadPoolExecutor(len(self._crew))
        try:
            for future in as_completed([threads.submit(attempt, job) for job in jobs]):
                yield future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        with ThreadPoolExecutor(len(self._crew)) as threads:
            threads.map(Worker.close, self._crew)


def _get_ready(setup: Callable[[], object] | None) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "this weight is not prepared")  # only --portable does that
    if setup is not None:
        setup()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError), torch.no_grad():
        while True:
            function, arguments = pipe.recv()
            pipe.send(_outcome(function, arguments))


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "done", function(*arguments)
    except WrongResultError as error:
        return "wrong", str(error)
    except Exception as error:  # whatever a candidate raises is its result, and is reported
        place = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"{type(error).__name__} at {os.path.basename(place.filename)}:{place.lineno}: {error}"
        return "error" if _gpu_survived() else "crash", detail.strip()[:2000]


def _gpu_survived() -> bool:
    """After a kernel's fault, every later call in the process fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
