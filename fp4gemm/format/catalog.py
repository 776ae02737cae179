"""The layouts by name, and the one that each architecture prepares."""

from fp4gemm.format.hopper_layout import HopperLayout
from fp4gemm.format.layouts import AiterLayout, Layout, PlainLayout

LAYOUTS: dict[str, Layout] = {"plain": PlainLayout(), "aiter": AiterLayout(), "hopper": HopperLayout()}
PREPARED_LAYOUTS = {"gfx950": "aiter", "sm_90": "hopper"}
