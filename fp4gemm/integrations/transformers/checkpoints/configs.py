"""A checkpoint's config.json, and the model class that it names."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from fp4gemm.integrations.transformers.checkpoints.describing import guarded
from fp4gemm.integrations.transformers.checkpoints.folders import CONFIG, read_json


def read_config(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The model's config, and apart from it the `quantization_config`, which is empty for a float model."""
    return parse_config(read_json(folder / CONFIG), folder / CONFIG)


def parse_config(entries: dict[str, Any], path: Path) -> tuple[Any, dict[str, Any]]:
    """The same from a file's entries, which it changes. Errors name the `path`."""
    if "model_type" not in entries:
        raise ValueError(
            f"{path} has no model_type, so it is not in transformers' layout. "
            "For GPT-OSS, give the repository's top folder and not original/"
        )
    if entries["model_type"] not in transformers.CONFIG_MAPPING:
        # A type that comes with its own code, such as Kimi-K2's, may name an architecture that is built in.
        if (built_in := _named_class(entries.get("architectures"))) is None:
            raise ValueError(
                f"the model_type of {path} is {entries['model_type']!r}, which transformers "
                f"{transformers.__version__} lacks; no code from a checkpoint is run"
            )
        entries["model_type"] = built_in.config_class.model_type
        entries.pop("auto_map", None)

    # Left in, it would make transformers look for its owner's package.
    text = entries["text_config"] if isinstance(entries.get("text_config"), dict) else {}
    outer, inner = (each.pop("quantization_config", None) for each in (entries, text))
    quantization = outer or inner or {}
    if not isinstance(quantization, dict):
        raise ValueError(f"the quantization_config of {path} is {quantization!r}; it must be a mapping")
    if quantization and "expert_dtype" in entries:
        quantization.setdefault("expert_dtype", entries["expert_dtype"])
    # Release 0.1 put its guard here, where `config.save_pretrained` would drop it.
    if entries.pop("transformers_weights", None) and quantization.get("transform_config"):
        quantization = guarded(quantization)
    with tempfile.TemporaryDirectory() as clean:
        (Path(clean) / CONFIG).write_text(json.dumps(entries))
        try:
            return transformers.AutoConfig.from_pretrained(clean, trust_remote_code=False), quantization
        except Exception as error:  # each config class checks its fields with errors of its own
            raise ValueError(f"transformers refuses {path}: {' '.join(str(error).split())}") from error


def model_class(config: Any) -> Any:
    if found := _named_class(config.architectures):
        return found
    # Published names can differ from transformers' own, as Kimi-K2.5's does. The type and the task find it.
    name = (config.architectures or [None])[0]
    _, has_task, task = str(name).rpartition("For")
    tables = (
        table for key, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_FOR_\w+_NAMES", key)
    )
    for candidate in (str(table.get(config.model_type)) for table in tables):
        if has_task and candidate.endswith(f"For{task}"):
            return getattr(transformers, candidate)
    raise ValueError(f"its architecture is {name!r}, which transformers {transformers.__version__} lacks")


def _named_class(architectures: Any) -> Any:
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None
