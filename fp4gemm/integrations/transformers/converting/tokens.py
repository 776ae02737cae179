"""The tokens that a conversion runs: those that calibrate it, and those that measure it."""

import tempfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoTokenizer

from fp4gemm.integrations.transformers.converting.side_files import write_files
from fp4gemm.nn.calibration.sampling import longest_input, why_it_cannot_write

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", ".model", ".spm")
_PASSAGES, _PASSAGE_TOKENS = 8, 256
# Beside the weights, sampling holds a KV cache and logits.
_SAMPLING_OVERHEAD = 1.25
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def read_tokenizer(side_files: Mapping[str, bytes], config: Any) -> Any:
    if not any(name.endswith(_VOCABULARIES) for name in side_files):
        raise ValueError("it has no tokenizer")
    with tempfile.TemporaryDirectory() as clean:
        write_files(Path(clean), side_files)
        try:
            return AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
        except Exception as error:  # each kind of tokenizer has errors of its own
            reason = " ".join(str(error).split())
            raise ValueError(f"its tokenizer does not load without running its code: {reason}") from error


def held_out_tokens(model: Any, tokenizer: Any) -> tuple[Tensor, str]:
    """[B, T] ids, and what they are. Every conversion of a model gets the same, so figures compare."""
    length, vocabulary = longest_input(model, _PASSAGE_TOKENS), len(model.get_input_embeddings().weight)
    if tokenizer is not None:
        passages = (files(__package__) / "held_out.txt").read_text("utf-8").split("\n=====\n")
        rows = [tokenizer(each, truncation=True, max_length=length)["input_ids"] for each in passages]
        ids = torch.tensor([row[: min(map(len, rows))] for row in rows])
        known = ids != (-1 if tokenizer.unk_token_id is None else tokenizer.unk_token_id)
        if ids.numel() and ids.max() < vocabulary and known.float().mean() > 0.5:
            return ids, "tokens of held-out text"
    # Special tokens lie at one end of a vocabulary or the other.
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary // 8, vocabulary // 2 + 1, (_PASSAGES, length // 4), generator=generator)
    return ids, "random tokens, for want of a tokenizer that reads our text"


def why_no_sampling(model: Any, device: torch.device) -> str | None:
    if reason := why_it_cannot_write(model):
        return reason
    needed = _SAMPLING_OVERHEAD * sum(each.nbytes for each in model.parameters())
    if needed > (free := free_memory(device)):
        return (
            f"sampling needs {needed / 1e9:,.1f} GB for all of it, and {device} has {free / 1e9:,.1f} GB free"
        )
    return None


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    available = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdecimal() else available
