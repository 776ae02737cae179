from dataclasses import dataclass


@dataclass(frozen=True)
class SwiGLU:
    projections = 2


Activation = SwiGLU
