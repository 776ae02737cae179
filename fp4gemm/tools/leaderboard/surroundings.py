"""What a submission finds during a check: junk in new memory and, with no GPU, a stand-in for one."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import fp4gemm.sim

_ALLOCATORS = "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"
_JUNK = 0xFF  # NaN in every float format
# What the board's runner has and the simulator lacks. `reference` and `utils` are the public harness's.
_RUNNERS_PACKAGES = "aiter", "flydsl", "hip"
_HARNESS_MODULES = "reference", "utils"
_ROCM_FILE = re.compile(r"hipcc|amdclang|libamdhip64|libhiprtc|rocminfo|/opt/rocm")
_UNKNOWN_TO_CLANG = re.compile(
    r"error: (?:use of undeclared identifier|unknown type name) ('\w+')|('\S+') file not found"
)


class AsOnTheBoard(TorchFunctionMode):
    """New memory holds junk, where fresh pages would hold zeros. In the simulator, "cuda" is the CPU."""

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        arguments: tuple[Any, ...] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        name, options = getattr(function, "__name__", ""), options or {}
        if _simulated:
            if name == "cuda":
                return arguments[0]
            if getattr(function, "__self__", None) is torch.Tensor.is_cuda and _called_by_submission(1):
                return True
            if name == "to":
                arguments = tuple(map(_on_the_cpu, arguments))
            if "device" in options:
                options = options | {"device": _on_the_cpu(options["device"])}
        result = function(*arguments, **options)
        if name in _ALLOCATORS and not result.is_meta and (not _simulated or _simulated[-1].execute):
            result.untyped_storage().fill_(_JUNK)
        return result


def _on_the_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _called_by_submission(depth: int) -> bool:
    return sys._getframe(depth + 1).f_globals.get("__name__") == "submission"


_simulated: list["fp4gemm.sim.Run"] = []


class Needs:
    """What the submission asked for that only the board's runner has, even if it then went on without."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}

    def find_spec(self, name: str, *_: Any) -> None:
        """Last in `sys.meta_path`, this hears of each module that was not found."""
        if name.partition(".")[0] in _RUNNERS_PACKAGES and _submission_is_importing():
            self.names[name] = None

    def note_error(self, error: BaseException) -> None:
        if isinstance(error, ModuleNotFoundError) and error.name in _HARNESS_MODULES:
            self.names[f"{error.name}.py of the public harness, on PYTHONPATH"] = None
        elif isinstance(error, OSError) and (found := _ROCM_FILE.search(str(error))):
            self.names[f"ROCm's {found[0]}"] = None
        elif isinstance(error, RuntimeError) and (found := _UNKNOWN_TO_CLANG.search(str(error))):
            self.names[f"{found[1] or found[2]} in its HIP, which the simulator's headers lack"] = None

    def refusing(self, name: str, error: type[Exception] = RuntimeError) -> Callable[..., NoReturn]:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            self.names[name] = None
            raise error(f"{name} needs a GPU")

        return refuse

    def missing_attribute(self, module: str) -> Callable[[str], NoReturn]:
        def look_up(name: str) -> NoReturn:
            if not name.startswith("__") and _called_by_submission(1):
                self.names[f"{module}.{name}"] = None
            raise AttributeError(f"the simulator's {module} has no {name}")

        return look_up


def _submission_is_importing() -> bool:
    """Torch and Triton look for optional packages too."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "submission"


@contextmanager
def standing_in_for_the_runner(run: "fp4gemm.sim.Run", needs: Needs) -> Iterator[None]:
    """For use inside the simulator's block."""
    from torch.utils import cpp_extension

    with ExitStack() as patches:
        replacements: list[tuple[object, str, object]] = [
            (sys, "meta_path", [*sys.meta_path, needs]),
            (cpp_extension, "load", needs.refusing("torch.utils.cpp_extension.load")),
            (cpp_extension, "load_inline", needs.refusing("torch.utils.cpp_extension.load_inline")),
            (torch.cuda, "_lazy_init", needs.refusing("torch.cuda")),
            (torch.cuda, "CUDAGraph", needs.refusing("torch.cuda.CUDAGraph")),
            (torch.cuda, "Event", needs.refusing("torch.cuda.Event")),
            (torch.cuda, "synchronize", lambda device=None: None),
            (torch.cuda, "is_available", lambda: _called_by_submission(1)),
        ]
        for name, module in sys.modules.items():
            if name.partition(".")[0] == "aiter" and module is not None:
                # For good: these modules are this block's own, and the submission keeps them after it.
                vars(module)["__getattr__"] = needs.missing_attribute(name)
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        _simulated.append(run)
        patches.callback(_simulated.pop)
        yield
