"""Running one batch of workgroups to its end.

Waves at the same instruction execute it together. A branch that they disagree on splits them; the part
that is furthest behind runs first, so the parts meet again where the paths do.
"""

import functools
from collections.abc import Callable

import numpy as np

from fp4gemm.sim.code_object import Kernel
from fp4gemm.sim.decode import Instruction
from fp4gemm.sim.errors import SimulationError
from fp4gemm.sim.hazards import check_wait_states
from fp4gemm.sim.isa import Step, Stop, build_step
from fp4gemm.sim.waits import Outstanding
from fp4gemm.sim.waves import Batch, Waves

Places = dict[int, Waves]  # position in the code -> the waves there
Outcome = np.ndarray | Stop | None
# Steps waves from one position towards another. Returns where they got to, and why they stopped short.
Stepper = Callable[[Waves, int, int], tuple[int, Outcome]]


def run_batch(kernel: Kernel, batch: Batch, executed: list[int]) -> None:
    """Adds to `executed`, for each position in the code, the number of waves that pass it."""
    schedule(kernel, batch, functools.partial(_execute, kernel, executed), batch.lds.barrier)


def schedule(kernel: Kernel, batch: Batch, stepper: Stepper, at_each_barrier: Callable[[], None]) -> None:
    ready: Places = {0: Waves(batch, np.arange(len(batch.scc)), Outstanding())}
    while ready:
        at_barrier: Places = {}
        while ready:
            _advance(kernel, ready, at_barrier, stepper)
        try:
            at_each_barrier()
        except SimulationError as error:
            raise type(error)(f"kernel {kernel.name}: {error}") from None
        ready = at_barrier


@functools.cache
def _steps(kernel: Kernel) -> list[tuple[Step, int] | None]:
    """For each instruction, once it has first been reached: its closure and the registers that it uses."""
    return [None] * len(kernel.lines)


def _execute(
    kernel: Kernel, executed: list[int], waves: Waves, position: int, stop: int
) -> tuple[int, Outcome]:
    steps, outstanding, outcome = _steps(kernel), waves.outstanding, None
    try:
        while outcome is None and position != stop:
            if (built := steps[position]) is None:
                check_wait_states(kernel.lines, position)
                instruction = Instruction(kernel.lines[position])
                built = steps[position] = (build_step(instruction), instruction.used_registers)
            step, registers = built
            if registers & outstanding.registers:
                outstanding.check(registers)
            outcome = step(waves)
            executed[position] += waves.count
            position += 1
    except SimulationError as error:
        raise type(error)(f"kernel {kernel.name}, {kernel.lines[position]}: {error}") from None
    return position, outcome


def _advance(kernel: Kernel, ready: Places, at_barrier: Places, stepper: Stepper) -> None:
    """Run the hindmost waves until they branch, stop or catch up with others."""
    position = min(ready)
    waves = ready.pop(position)
    position, outcome = stepper(waves, position, min(ready, default=len(kernel.lines)))
    if outcome is None:
        if position == len(kernel.lines):
            raise SimulationError(f"kernel {kernel.name} ran past its last instruction")
        _place(ready, position, waves)
    elif outcome is Stop.BARRIER:
        _place(at_barrier, position, waves)
    elif isinstance(outcome, np.ndarray):
        address = kernel.lines[position - 1].branch_target
        assert address is not None
        target, taken = kernel.position_of[address], np.count_nonzero(outcome)
        if taken in (0, outcome.size):
            _place(ready, target if taken else position, waves)
        else:
            _place(ready, target, waves.part(outcome))
            _place(ready, position, waves.part(~outcome))


def _place(places: Places, position: int, waves: Waves) -> None:
    places[position] = places[position].joined(waves) if position in places else waves
