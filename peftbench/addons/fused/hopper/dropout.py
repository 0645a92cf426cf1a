"""Dropout as the kernels take it: the structures of dropout.cuh."""

import ctypes

from ..masks import Dropout, mask_arguments


class DropoutStruct(ctypes.Structure):
    _fields_ = (("seed", ctypes.c_void_p), ("threshold", ctypes.c_int))


class MaskedTerm(ctypes.Structure):
    _fields_ = (("d_low", ctypes.c_void_p), ("a_transposed", ctypes.c_void_p), ("dropout", DropoutStruct))


def dropout_struct(dropout: Dropout | None) -> DropoutStruct:
    seed, threshold = mask_arguments(dropout)
    return DropoutStruct(None if seed is None else seed.data_ptr(), threshold)
