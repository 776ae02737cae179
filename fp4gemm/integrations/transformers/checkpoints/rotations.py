"""Block rotations in compressed-tensors' terms: its `transform_config`, and how its entries name layers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import BLOCK

# A layer's name on disk, then the names that it gets on its way into the model. A config may use any.
Names = Sequence[str]
# The matrix that rotates a layer's input is stored under that layer, as `<group>_input.weight`.
MATRIX_KEY = re.compile(r"\.\w+_input\.weight$")
OUR_MATRIX = "v_input.weight"
# transformers ignores `transform_config`, and would run rotated weights on plain inputs. It reads its
# weights' file name from this entry of config.json, which no other loader does, and so shows this sentence.
TRANSFORMERS_GUARD = {
    "transformers_weights": "this checkpoint's weights are rotated, which transformers' own loader would "
    "ignore. Open it with fp4gemm.nn.load, or pass config=fp4gemm.nn.load_config(...)"
}

_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")
_OURS = {"type": "hadamard", "head_dim": BLOCK, "randomize": False, "requires_grad": False}


def hadamard_matrix() -> Tensor:
    """Of ones and minus ones, as compressed-tensors stores it."""
    return rotate_blocks(torch.eye(BLOCK, device="cpu"), BLOCK).sign()


def targeted(targets: Iterable[str]) -> Callable[[Names], str | None]:
    """Finds the target that a linear layer falls under: its name, else a pattern, else its class."""
    exact = dict.fromkeys(targets)
    patterns = {target: re.compile(target[3:]) for target in exact if target.startswith("re:")}

    def target_of(names: Names) -> str | None:
        by_name = (name for name in names if name in exact)
        by_pattern = (target for target, pattern in patterns.items() if any(map(pattern.match, names)))
        return next(by_name, None) or next(by_pattern, None) or ("Linear" if "Linear" in exact else None)

    return target_of


def read_rotations(config: Mapping[str, Any] | None) -> Callable[[Names], int | None]:
    """Transforms that are already folded into the weights need nothing from us, whatever they are."""
    if config and not config.get("config_groups") and config.keys() != {"config_groups"}:
        raise ValueError("its transform_config has no config_groups")
    entries = []
    for label, group in ((config or {}).get("config_groups") or {}).items():
        for entry in group.get("apply") or ():
            if entry.get("location") not in _FOLDED_INTO_WEIGHTS:
                targets, ignore = (_listed(entry.get(key)) for key in ("targets", "ignore"))
                _check_supported(f"transform_config's group {label!r}", group, entry.get("location"), targets)
                entries.append((targeted(targets), targeted(ignore)))

    def rotation_of(names: Names) -> int | None:
        # The matrix is its own inverse.
        return (
            BLOCK
            if sum(bool(wanted(names) and not ignored(names)) for wanted, ignored in entries) % 2
            else None
        )

    return rotation_of


def _listed(targets: str | list[str] | None) -> list[str]:
    return [targets] if isinstance(targets, str) else targets or []


def _check_supported(where: str, group: Mapping[str, Any], location: object, targets: list[str]) -> None:
    wrong = [f"{key}={group.get(key)!r}" for key, ours in _OURS.items() if (group.get(key) or False) != ours]
    wrong += [f"location={location!r}"] if location != "input" else []
    wrong += [f"the target {each!r}" for each in targets if each[:1].isupper() and each != "Linear"]
    if wrong:
        raise ValueError(
            f"{where} is a rotation with {' and '.join(wrong)}; fp4gemm rotates only linear layers' inputs, "
            f"with type='hadamard' and head_dim={BLOCK}"
        )


def write_rotations(ignore: list[str]) -> dict[str, Any]:
    """Every linear layer but these is rotated."""
    apply = [
        {"targets": ["Linear"], "location": location, "inverse": inverse, "ignore": ignore}
        for location, inverse in (("input", False), ("weight_input", True))
    ]
    return {"config_groups": {"v": {**_OURS, "apply": apply, "precision": "torch.float32"}}}
