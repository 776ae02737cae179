"""The text of hip/quantize.hip. A leaderboard submission has a literal in this module's place."""

import functools
from pathlib import Path


@functools.cache
def read_hip_source() -> str:
    package = Path(__file__).resolve().parents[3]
    # A wheel holds hip/ inside the package, a checkout beside it.
    root = package if (package / "hip").is_dir() else package.parent
    return (root / "hip" / "quantize.hip").read_text(encoding="utf-8")
