"""From this folder's CUDA source to machine code, by NVRTC. torch's CUDA builds bring it and its bindings along."""

import functools
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
THIN_COLUMNS = 16
COUNTERS = 4096  # Of tiles, in each kernel. A CUDA stream needs one.


def checked(answer: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any result."""
    status, *results = answer
    if status:
        raise RuntimeError(f"CUDA gave {status.name} for a Hopper kernel.")
    return results[0] if results else None


def wgmma_source(columns: int) -> str:
    """A function that adds the product of 64 x 16 and 16 x `columns` to a warpgroup's sums."""
    count = columns // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return f"""
        template <int LEFT_TRANSPOSED, int RIGHT_TRANSPOSED>
        INLINE void wgmma(float (&sums)[{count}], u64 left, u64 right) {{
            asm volatile(
                "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16"
                " {{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, %{count + 2}, %{count + 3};"
                : {sums} : "l"(left), "l"(right), "n"(LEFT_TRANSPOSED), "n"(RIGHT_TRANSPOSED));
        }}
    """


@functools.cache
def build(name: str, **constants: Any) -> tuple[bytes, str]:
    """The machine code of NAME.cu, and the compiler's report."""
    from cuda.bindings import nvrtc

    products = map(wgmma_source, (THIN_COLUMNS, constants["COLUMNS"]))
    source = "\n".join(['#include "ptx.cuh"', *products, f'#include "{name}.cu"'])
    flags = ["--gpu-architecture=sm_90a", "--std=c++17", "--ftz=true", "--ptxas-options=--verbose", f"-I{FOLDER}"]
    flags += ["--device-as-default-execution-space", f"-DCOUNTERS={COUNTERS}"]
    flags += [f"-D{constant}={value}" for constant, value in constants.items()]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if status:
            raise RuntimeError(f"NVRTC cannot build {name}.cu:\n{log.decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code), log.decode()
