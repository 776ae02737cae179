"""Block rotations in a checkpoint: compressed-tensors' `transform_config`, and Quark's `algo_config`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import BLOCK

# A layer's name on disk, then the names that it gets on its way into the model. A config may use any.
Names = Sequence[str]
# The matrix that rotates a layer's input is stored under that layer, by compressed-tensors or by Quark.
MATRIX_KEY = re.compile(r"\.(\w+_input\.weight|input_rotation)$")
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.\w+")
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")
_OURS = {"type": "hadamard", "head_dim": BLOCK, "randomize": False, "requires_grad": False}


def hadamard_matrix() -> Tensor:
    """Of ones and minus ones, as checkpoints store it."""
    return rotate_blocks(torch.eye(BLOCK, device="cpu"), BLOCK).sign()


def rotation_tensors(format: str, rotated: Iterable[str]) -> dict[str, Tensor]:
    """What is stored beside the rotated matrices of these names."""
    names, matrix = list(rotated), hadamard_matrix()
    if format != "quark":
        return {f"{name}.v_input.weight": matrix.bfloat16() for name in names}
    # vLLM cannot rotate experts' inputs, and says so if the layer as a whole has a matrix.
    names += [found[1] for name in names if (found := _ONE_EXPERT.fullmatch(name))]
    return {f"{name}.input_rotation": matrix.to(torch.int8) for name in dict.fromkeys(names)}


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


def read_quark_rotations(algorithms: Any) -> Callable[[Names], int | None]:
    rotated: set[str] = set()
    for algorithm in _listed(algorithms):
        if algorithm.get("name") != "quarot" and not any(
            map(algorithm.get, ("online_r1_rotation", "r3", "r4"))
        ):
            continue
        online = algorithm.get("online_config") or {}
        others = algorithm.get("r3") or algorithm.get("trainable") or online.get("use_input_prescale")
        if others or algorithm.get("rotation_size") != BLOCK or not online.get("online_rotation_layers"):
            raise ValueError(
                "algo_config rotates activations at run time in a way that fp4gemm does not. It applies a "
                f"Hadamard matrix with rotation_size={BLOCK} to the inputs of online_rotation_layers"
            )
        rotated.update(online["online_rotation_layers"])
    rotated |= {found[1] for name in rotated if (found := _ONE_EXPERT.fullmatch(name))}
    return lambda names: None if rotated.isdisjoint(names) else BLOCK


def _listed(entries: Any) -> list[Any]:
    return [entries] if isinstance(entries, str | dict) else entries or []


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


def write_quark_rotations(rotated: list[str]) -> list[dict[str, Any]]:
    online = {"shared_parallel": None, "online_rotation_layers": rotated}
    algorithm = {"name": "rotation", "scaling_layers": {}, "online_r1_rotation": True, "rotation_size": BLOCK}
    return [algorithm | {"online_config": online}]
