"""`torch.cuda._compile_kernel` for the simulator, with the real hiprtc in place of clang."""

import subprocess
import sys
import tempfile
from pathlib import Path

from fp4gemm.sim.code_object import load_kernels
from fp4gemm.sim.standins.hip_compiler import HipKernel
from scripts.rocm.packages import DEBIAN, unpack_debian

_DRIVER = Path(__file__).with_name("hiprtc_driver.py")


def compile_with_hiprtc(source: str, name: str) -> HipKernel:
    unpack_debian()
    library = next(DEBIAN.glob("usr/lib/*/libhiprtc.so"))
    loader = next(library.parent.glob("ld-linux*")), "--library-path", library.parent
    options = "--offload-arch=gfx950", f"-I{DEBIAN / 'usr' / 'include'}"  # as torch passes them
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.co")
        command = *loader, sys.executable, "-I", "-S", _DRIVER, library, name, output, *options
        done = subprocess.run(list(map(str, command)), input=source, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise RuntimeError(f"hiprtc failed with status {done.returncode}:\n{done.stderr}")
        return HipKernel(load_kernels(output.read_bytes())[done.stdout.strip()])
