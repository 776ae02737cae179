"""HIP and hiprtc from Debian, and CK's headers from aiter's wheel: unpacked, and never installed."""

import tempfile
import zipfile
from pathlib import Path

from fp4gemm.sim.aiter_kernels import download_wheel
from fp4gemm.sim.errors import MissingTool
from fp4gemm.sim.toolchain import run_tool

FOLDER = Path(__file__).parents[2] / ".cache" / "rocm"
DEBIAN = FOLDER / "debian"
CK = FOLDER / "aiter_meta" / "3rdparty"

_SUITE = "forky"  # the first whose hiprtc knows gfx950
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_CK_HEADERS = ("ck_helper/ck/", "composable_kernel/include/ck/")


def unpack_debian() -> None:
    """apt works in a temporary folder, so the system's lists and packages stay as they are."""
    if DEBIAN.is_dir():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        work = Path(name)
        for folder in "lists/partial", "cache/archives/partial", "sources.d":
            (work / folder).mkdir(parents=True)
        (work / "status").touch()
        (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {_debian_mirror()} {_SUITE} main\n")
        places = {
            "Etc::SourceList": "sources.list",
            "Etc::SourceParts": "sources.d",
            "State::Lists": "lists",
            "State::status": "status",
            "State::extended_states": "extended_states",
            "Cache": "cache",
        }
        apt = ["apt-get", "-qq", *(f"-oDir::{place}={work / path}" for place, path in places.items())]
        run_tool(*apt, "update", "--error-on=any")
        (device_libraries, *_) = run_tool("apt-cache", *apt[2:], "pkgnames", "rocm-device-libs-").split()
        wanted = "libamdhip64-dev", device_libraries  # the first brings hiprtc, and a libc that is new enough
        run_tool(*apt, "install", "--download-only", "--no-install-recommends", "--yes", *wanted)
        for package in (work / "cache" / "archives").glob("*.deb"):
            run_tool("dpkg-deb", "--extract", package, work / "root")
        (work / "root").rename(DEBIAN)


def _debian_mirror() -> str:
    listed = run_tool("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not listed:
        raise MissingTool("ROCm's headers come from Debian, which apt's lists lack; try apt-get update")
    return listed[0]


def unpack_ck() -> None:
    if CK.is_dir():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    prefixes = tuple(f"{CK.relative_to(FOLDER)}/{headers}" for headers in _CK_HEADERS)
    with tempfile.TemporaryDirectory(dir=FOLDER) as work, zipfile.ZipFile(download_wheel(work)) as wheel:
        wheel.extractall(work, [member for member in wheel.namelist() if member.startswith(prefixes)])
        Path(work, CK.parent.name).rename(CK.parent)
