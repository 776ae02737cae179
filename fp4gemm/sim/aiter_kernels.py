"""Getting AMD's ASM GEMM code objects out of the amd-aiter wheel, which is never installed."""

import os
import sys
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

from fp4gemm.sim.toolchain import run_tool

_REQUIREMENT = (
    "amd-aiter==0.1.7.post2.dev18 "
    "--hash=sha256:fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"
)
_MEMBERS = "aiter_meta/hsa/gfx950/f4gemm/*.co"
_KERNEL_COUNT = 35


def fetch_aiter_kernels(folder: str | os.PathLike[str]) -> Path:
    """Put aiter's 35 gfx950 a4w4 code objects in `folder`. Downloads 40 MB with pip unless they are there."""
    folder = Path(folder)
    if len(list(folder.glob("f4gemm_*.co"))) >= _KERNEL_COUNT:
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    # Staged beside the result, so that each file appears whole even when several processes fetch at once.
    with (
        tempfile.TemporaryDirectory(dir=folder) as staging,
        zipfile.ZipFile(download_wheel(staging)) as wheel,
    ):
        for member in map(PurePosixPath, wheel.namelist()):
            if member.match(_MEMBERS):
                os.replace(wheel.extract(str(member), staging), folder / member.name)
    return folder


def download_wheel(folder: str) -> Path:
    requirements = Path(folder, "requirements.txt")
    requirements.write_text(_REQUIREMENT, encoding="utf-8")
    options = ("--no-deps", "--only-binary=:all:", "--requirement", requirements, "--dest", folder)
    run_tool(sys.executable, "-m", "pip", "download", *options)
    return next(Path(folder).glob("*.whl"))
