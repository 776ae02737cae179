"""A Triton driver whose device is the simulator. Triton's own JIT, caches and compiler are untouched."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fp4gemm.sim.code_object import Kernel, load_kernels
from fp4gemm.sim.dispatch import Argument
from fp4gemm.sim.errors import MissingTool, SimulationError
from fp4gemm.sim.launch import launch
from fp4gemm.sim.report import Run
from fp4gemm.sim.resources import COMPUTE_UNITS, LDS_LIMIT
from fp4gemm.sim.waves import LANES

# Triton keeps compiled kernels by device number. No real GPU has this one, so the caches never mix.
_DEVICE = -950
_FLOAT_FORMATS = {"fp16": "<e", "fp32": "<f", "f32": "<f", "fp64": "<d"}


@contextmanager
def simulated_triton(run: Run) -> Iterator[None]:
    try:
        from triton.runtime import driver
    except ImportError as error:
        raise MissingTool("the gfx950 simulator needs Triton: pip install 'fp4gemm[sim]'") from error
    # Reading `driver.active` would create the real driver, or fail on a machine with no GPU.
    previous = driver._active
    driver.set_active(SimulatedDriver(run))
    try:
        yield
    finally:
        driver.set_active(previous)


class _Launcher:
    """Lives as long as its compiled kernel, and so finds the current run at each call."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature = source.signature
        self._metadata = metadata

    def __call__(self, x: int, y: int, z: int, _queue: int, kernel: Kernel, *rest: Any) -> None:
        from triton.runtime import driver

        if not isinstance(driver._active, SimulatedDriver):
            raise SimulationError(
                f"kernel {kernel.name} was compiled for the simulator; launch it in gfx950()"
            )
        if x * y * z == 0:
            return
        values = rest[4:]  # after two kinds of metadata and two hooks
        passed = _flatten(self._signature.keys(), self._signature.values(), values)
        # The parameters left over are Triton's scratch pointers, which stay null.
        arguments = [
            Argument(name, parameter[".offset"], _encode(kind, value, parameter[".size"]))
            for (name, kind, value), parameter in zip(passed, kernel.parameters, strict=False)
        ]
        block = (LANES * self._metadata.num_warps, 1, 1)
        launch(driver._active.run, kernel, (x, y, z), block, arguments, self._metadata.shared)


class _Utilities:
    def get_device_properties(self, _device: int) -> dict[str, Any]:
        return {
            "arch": "gfx950",
            "warpSize": LANES,
            "max_shared_mem": LDS_LIMIT,
            "multiprocessor_count": COMPUTE_UNITS,
        }

    def load_binary(self, name: str, binary: bytes, *_: Any) -> tuple[None, Kernel, int, int, int]:
        """No module handle: Triton would later ask whichever driver is active to unload it."""
        kernel = load_kernels(binary)[name]
        return None, kernel, kernel.metadata[".vgpr_count"], kernel.descriptor.scratch_bytes // 4, 1024


class SimulatedDriver:
    launcher_cls = _Launcher
    utils = _Utilities()

    def __init__(self, run: Run) -> None:
        self.run = run

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("hip", "gfx950", LANES)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return _DEVICE

    def get_current_stream(self, _device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _estimate_candidate


def _estimate_candidate(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """For `triton.autotune`, in milliseconds. A candidate is not executed, and its launch is not kept."""
    from triton.runtime import driver

    driver.active.run.autotuned = True
    with simulated_triton(candidate := Run(execute=False, clock=True)):
        call()
    return [candidate.estimate.us / 1e3] * len(quantiles)


def _flatten(
    names: Iterable[str], kinds: Iterable[Any], values: Iterable[Any]
) -> Iterator[tuple[str, str, Any]]:
    for name, kind, value in zip(names, kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten((f"{name}[{at}]" for at in range(len(kind))), kind, value)
        elif kind != "constexpr":
            yield name, kind, value


def _encode(kind: str, value: Any, size: int) -> torch.Tensor | bytes:
    if kind.startswith("*"):
        return value if isinstance(value, torch.Tensor) else value.base  # triton.reinterpret wraps a tensor
    if kind in _FLOAT_FORMATS:
        return struct.pack(_FLOAT_FORMATS[kind], value)
    if kind[0] in "iu":
        return int(value).to_bytes(size, "little", signed=value < 0)
    raise SimulationError(f"the simulator cannot pass an argument of type {kind}")
