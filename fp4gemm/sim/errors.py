"""What the simulator raises."""


class SimulationError(RuntimeError):
    """A kernel did something that is wrong on the chip, or that the simulator cannot follow."""


class UnsupportedInstruction(SimulationError):
    """An instruction, operand or modifier has no model here."""


class OutOfBounds(SimulationError):
    """An access left its tensor, the workgroup's LDS or the lane's scratch."""


class MissingWait(SimulationError):
    """A result was used too early: an `s_waitcnt` or an `s_nop` is missing."""


class MissingBarrier(SimulationError):
    """Two waves used the same LDS bytes, at least one writing, with no barrier between them."""


class MissingTool(RuntimeError):
    """A program or file that the simulator needs is not on this machine."""
