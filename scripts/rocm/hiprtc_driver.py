"""Compiles one kernel with hiprtc: `hiprtc_driver.py LIBRARY NAME OUTPUT OPTION... < SOURCE`.

It prints the kernel's symbol. hiprtc.py starts it under the newer libc that the library needs, and so it
imports only the standard library.
"""

import ctypes
import sys
from pathlib import Path


def main(library: str, name: str, output: str, *options: str) -> None:
    hiprtc, program, size = ctypes.CDLL(library), ctypes.c_void_p(), ctypes.c_size_t()

    def fetch(what: str) -> bytes:
        getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        getattr(hiprtc, f"hiprtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    hiprtc.hiprtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"kernel.cu", 0, None, None)
    hiprtc.hiprtcAddNameExpression(program, name.encode())
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    if status := hiprtc.hiprtcCompileProgram(program, len(words), words):
        sys.exit(f"hiprtc's status is {status}\n{fetch('ProgramLog').decode()}")
    Path(output).write_bytes(fetch("Code"))
    hiprtc.hiprtcGetLoweredName(program, name.encode(), ctypes.byref(symbol := ctypes.c_char_p()))
    print((symbol.value or b"").decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
