from typing import NamedTuple


class Target(NamedTuple):
    arch: str
    compute_units: int
