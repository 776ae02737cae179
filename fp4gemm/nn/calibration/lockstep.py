"""Runs a model's own `forward` on many batches at once, holding each at the door of every block.

Each batch has a thread, which serves only as a coroutine: one runs at a time. So whatever a model does
between its blocks, or hands from one to another, is done as it always is.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import nn

from fp4gemm.nn.calibration.batches import Batch


class Call(NamedTuple):
    block: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Abandoned(BaseException):
    """Unwinds a forward pass whose result nobody needs."""


class Pass(threading.Thread):
    """One batch's forward pass. `waiting` is the call that it wants made, or None once it is over."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(daemon=True)
        self.model, self.batch = model, batch
        self.waiting: Call | None = None
        self._calls: SimpleQueue[Call | Exception | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()

    def begin(self) -> None:
        self.start()
        self._wait()

    def resume(self, result: Any) -> None:
        self._results.put(result)
        self._wait()

    def abandon(self) -> None:
        if self.is_alive():
            self._results.put(_Abandoned)
            self.join()
        self.waiting = None

    def _wait(self) -> None:
        message = self._calls.get()
        if isinstance(message, Exception):
            message.add_note("The model raised this on a calibration batch.")
            raise message
        self.waiting = message

    def run(self) -> None:
        ending = None
        try:
            with torch.no_grad():
                self.model(*self.batch.args, **self.batch.kwargs)
        except _Abandoned:
            pass
        except Exception as error:
            ending = error
        finally:
            self._calls.put(ending)

    def ask(self, call: Call) -> Any:
        self._calls.put(call)
        if (result := self._results.get()) is _Abandoned:
            raise _Abandoned
        return result


@contextmanager
def in_lockstep(model: nn.Module, blocks: Sequence[str], batches: Sequence[Batch]) -> Iterator["Lockstep"]:
    lockstep = Lockstep(model, [Pass(model, batch) for batch in batches])
    try:
        for name in blocks:
            lockstep.hold_at(name)
        for each in lockstep.passes:
            each.begin()
        yield lockstep
    finally:
        for each in lockstep.passes:
            each.abandon()
        for name in blocks:
            lockstep.let_through(name)


class Lockstep:
    def __init__(self, model: nn.Module, passes: list[Pass]) -> None:
        self.model, self.passes = model, passes
        # Each held block's own `forward` attribute, if it had one, as accelerate gives them.
        self._own_forwards: dict[str, Callable[..., Any] | None] = {}

    def hold_at(self, name: str) -> None:
        block = self.model.get_submodule(name)
        self._own_forwards[name], run = vars(block).get("forward"), block.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            thread = threading.current_thread()
            return thread.ask(Call(name, args, kwargs)) if isinstance(thread, Pass) else run(*args, **kwargs)

        vars(block)["forward"] = forward

    def let_through(self, name: str) -> None:
        if name in self._own_forwards:
            attributes = vars(self.model.get_submodule(name))
            del attributes["forward"]
            if own := self._own_forwards.pop(name):
                attributes["forward"] = own
