"""Whether saving to a folder would destroy a model that cannot be made again from the one being saved."""

from pathlib import Path
from typing import Any

from fp4gemm.integrations.transformers.checkpoints.folders import (
    CONFIG,
    WEIGHT_FILES,
    clear_killed_saves,
    one_at_a_time,
    read_json,
)
from fp4gemm.integrations.transformers.checkpoints.schemes import read_scheme
from fp4gemm.nn.packed import PackedModule


def holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (*WEIGHT_FILES, "pytorch_model*.bin"))


def check_destination(folder: Path, model: Any) -> None:
    clear_killed_saves(folder)
    if not holds_weights(folder) or _holds_mxfp4(folder):
        return
    with one_at_a_time(folder):  # the config is away while another saver moves its files in
        if _holds_mxfp4(folder):
            return
    source = Path(model.name_or_path).expanduser()
    is_source = bool(model.name_or_path) and source.is_dir() and source.samefile(folder)
    if is_source or any(isinstance(each, PackedModule) for each in model.modules()):
        raise ValueError(
            f"{folder} holds a model that is not in MXFP4, and quantising cannot be undone. "
            "Save to another folder, or delete that model first"
        )


def _holds_mxfp4(folder: Path) -> bool:
    try:
        entries = read_json(folder / CONFIG)
        scheme = entries.get("quantization_config") or entries["text_config"]["quantization_config"]
        read_scheme({"expert_dtype": entries.get("expert_dtype")} | scheme, "a16w4", None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
    # A scheme that we read may still be FP8 alone.
    return "fp4" in str([scheme, entries.get("expert_dtype")]) or scheme.get("bits") == 4
