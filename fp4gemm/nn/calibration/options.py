"""What a user may ask of calibration, and what it does when they do not say."""

from dataclasses import dataclass

from torch import nn

from fp4gemm.nn.calibration.smoothed import has_adapters


@dataclass(frozen=True)
class SelfCalibration:
    """For `convert(calibration=...)`: that many tokens, sampled from the float model at temperature 1."""

    tokens: int = 32768
    seed: int = 0

    def __post_init__(self) -> None:
        if type(self.tokens) is not int or self.tokens < 1:
            raise ValueError(f"SelfCalibration's tokens is {self.tokens!r}; it must be a positive integer")
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise ValueError(f"SelfCalibration's seed is {self.seed!r}; it must be from 0 to 2**63 - 1")


def smoothing_pays(precision: str, rotation: int | None, self_calibrated: bool) -> bool:
    """It gains only in a4w4 and on text like the model's own, and with no rotation it can hurt."""
    return precision == "a4w4" and rotation is not None and self_calibrated


def should_smooth(
    asked: bool | None, model: nn.Module, precision: str, rotation: int | None, calibration: object
) -> bool:
    if asked is None:
        own_text = isinstance(calibration, SelfCalibration)
        return smoothing_pays(precision, rotation, own_text) and not has_adapters(model)
    if not isinstance(asked, bool):
        raise TypeError(f"smooth is {asked!r}; it must be True, False or None")
    if asked and calibration is None:
        raise ValueError(
            "smooth=True needs each layer's inputs; add calibration=fp4gemm.nn.SelfCalibration()"
        )
    if asked and has_adapters(model):
        raise ValueError("smoothing would make this model's adapters wrong; merge them first")
    return asked
