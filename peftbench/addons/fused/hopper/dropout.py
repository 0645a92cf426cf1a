"""Dropout as the kernels take it: the structures of dropout.cuh."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..masks import Dropout, mask_arguments

MOST_TERMS = 3  # As many as a kernel has frozen products.


class MaskedTerm(NamedTuple):
    """`mask * (d_low @ a)`. `d_low` may be some columns of a wider matrix."""

    d_low: Tensor
    a: Tensor
    dropout: Dropout


class DropoutStruct(ctypes.Structure):
    _fields_ = (("seed", ctypes.c_void_p), ("threshold", ctypes.c_int))


class TermStruct(ctypes.Structure):
    _fields_ = (
        ("d_low", ctypes.c_void_p),
        ("a_transposed", ctypes.c_void_p),
        ("d_low_stride", ctypes.c_int),
        ("dropout", DropoutStruct),
    )


class TermsStruct(ctypes.Structure):
    _fields_ = (("each", TermStruct * MOST_TERMS),)
    transposed: Any  # The memory that the terms point to, which must last until the launch.


def dropout_struct(dropout: Dropout | None) -> DropoutStruct:
    seed, threshold = mask_arguments(dropout)
    return DropoutStruct(None if seed is None else seed.data_ptr(), threshold)


def terms_struct(terms: Sequence[MaskedTerm]) -> TermsStruct:
    ranks = {len(term.a) for term in terms}
    assert len(ranks) <= 1, "A kernel is built for one rank."
    assert not any(term.d_low.stride(0) % len(term.a) for term in terms), "It steps through `d_low` in whole ranks."
    struct = TermsStruct()
    struct.transposed = torch.stack([term.a.T for term in terms]) if terms else ()
    for index, (term, a) in enumerate(zip(terms, struct.transposed, strict=True)):
        dropout = dropout_struct(term.dropout)
        struct.each[index] = TermStruct(term.d_low.data_ptr(), a.data_ptr(), term.d_low.stride(0), dropout)
    return struct
