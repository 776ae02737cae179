from typing import NamedTuple


class Rounding(NamedTuple):
    scale: str = "even"  # or "floor" or "rceil"
    ties: str = "even"  # or "away"
