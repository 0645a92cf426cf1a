"""Calls of the CUDA driver: a kernel's arguments, and its launch on torch's current stream."""

import ctypes
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .build import COUNTERS, build, checked

THREADS = 384
SHARED_BYTES = 227 * 1024
TensorMap = ctypes.c_char * 128
NO_MAP = TensorMap()
FREE_COUNTERS = itertools.count()


def boxes(size: tuple[int, int], *matrices: Tensor | None) -> list[Any]:
    """The tensor maps by which a kernel copies boxes of that size between bfloat16 matrices and shared memory."""
    return [NO_MAP if one is None else tensor_map(one.data_ptr(), one.shape, one.stride(0), *size) for one in matrices]


@functools.lru_cache(maxsize=8192)  # The allocator hands out the same addresses in every step.
def tensor_map(address: int, shape: tuple[int, int], stride: int, rows: int, columns: int) -> Any:
    from cuda.bindings import driver

    answer = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        2,
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(2 * stride)],
        [driver.cuuint32_t(columns), driver.cuuint32_t(rows)],
        [driver.cuuint32_t(1), driver.cuuint32_t(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * columns}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = checked(answer)
    return TensorMap.from_buffer_copy(TensorMap.from_address(encoded.getPtr()))


@functools.cache
def resident_blocks(device: torch.device) -> int:
    """One for each SM, in clusters of two."""
    return torch.cuda.get_device_properties(device).multi_processor_count // 2 * 2


@functools.cache
def load(device: torch.device, name: str, **constants: Any) -> Any:
    """The kernel in the current context, which must be that device's."""
    from cuda.bindings import driver

    code, _ = build(name, **constants)
    module = checked(driver.cuModuleLoadData(code))
    kernel = checked(driver.cuModuleGetFunction(module, name.encode()))
    shared_memory = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(kernel, shared_memory, SHARED_BYTES))
    return kernel


@functools.cache
def counter_of(_stream: int) -> int:
    number = next(FREE_COUNTERS)
    if number >= COUNTERS:
        raise RuntimeError(f"The Hopper matmuls serve at most {COUNTERS} CUDA streams in a process. Reuse streams.")
    return number


def as_c_value(argument: Any) -> Any:
    if isinstance(argument, TensorMap | ctypes.Structure):
        return argument
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def launch(device: torch.device, name: str, arguments: list[Any], **constants: Any) -> None:
    from cuda.bindings import driver

    kernel = load(device, name, **constants)
    stream = torch.cuda.current_stream(device).cuda_stream
    values = list(map(as_c_value, [*arguments, counter_of(stream)]))
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    grid = (resident_blocks(device), 1, 1)
    block = (THREADS, 1, 1)
    checked(driver.cuLaunchKernel(kernel, *grid, *block, SHARED_BYTES, stream, ctypes.addressof(pointers), 0))
