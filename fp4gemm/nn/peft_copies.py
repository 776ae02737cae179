"""PEFT's `modules_to_save` copies a layer to train it or to load trained floats, so the copy is floats.

PEFT says nothing to the copy before it asks for its keys, and so only the call stack tells.
"""

import inspect
from typing import Any

_ASKS_FOR_KEYS = "ModulesToSaveWrapper.adapter_state_dict_load_map"


def become_floats_if_peft_copied(layer: Any) -> None:
    if _locals_of("ModulesToSaveWrapper.update") is not None:
        layer.become_floats({})
        layer._register_state_dict_hook(_leave_out_unsaved)


def _leave_out_unsaved(layer: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Release 0.1 left the copy frozen, and its adapters hold the base's bytes. PEFT insists on each key."""
    call = _locals_of("set_peft_model_state_dict")
    adapter = call["peft_model_state_dict"] if call and _locals_of(_ASKS_FOR_KEYS) is not None else ()
    if any(key.endswith("_blocks") for key in adapter):
        for name, _ in layer.named_parameters():
            if not name.endswith("bias") or not any(key.endswith(f".{name}") for key in adapter):
                del state[prefix + name]


def _locals_of(function: str) -> dict[str, Any] | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != function:
        frame = frame.f_back
    return None if frame is None else frame.f_locals
