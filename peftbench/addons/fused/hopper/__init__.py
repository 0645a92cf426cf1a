"""Matmuls of our own for Hopper GPUs, whose epilogues do the passes over memory that follow cuBLAS's.

An adapter's term is a few more steps of the frozen matmul, unless it passes through dropout's mask.
All matrices are bfloat16, with contiguous rows.
"""

import contextlib
import functools
import importlib.metadata
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation import Activation
from ..low_rank import Sums, Term
from ..masks import Dropout
from ..pointwise import is_hopper
from .dropout import MaskedTerm, dropout_struct
from .launch import boxes, launch, resident_blocks

FEWEST_TOKENS = 1024  # With fewer there are too few tiles to fill the GPU.
MAX_RANK = 64  # With dropout, and of the thin product in the forward pass's epilogue.
MAX_BACKWARD_RANK = 32  # Of the thin products in the backward pass's epilogue. Beyond it, cuBLAS's are quicker.
ALIGNMENT = 8  # Of every width and rank: the copies move 16 bytes at a time.
TILE_ROWS = 128
STEP = 64  # The depth of a box of a factor.
OUTPUT_BOX = (16, 32)
SLICE = 16  # The ranks of a thin matrix that an epilogue takes at once.
# Constants of the kernels, which pipeline.cuh explains. Chosen on an H100.
GATE_UP = {"PINGPONG": 1, "COLUMNS": 192, "STAGES": 5}
GATE_UP_BACKWARD = GATE_UP | {"STAGES": 4}  # Its epilogue needs more shared memory.
PROJECT = {"PINGPONG": 0, "STAGES": 4}
PROJECT_COLUMNS = (256, 224, 192, 128)
TILE_OVERHEAD = 32  # What a tile costs besides its columns, in columns.


class Adapters(NamedTuple):
    """Of gate, up and down, with one rank. `low` is gate's and then up's, or that of a layer which is both."""

    low: Any = None
    gate_b: Any = None
    up_b: Any = None
    scale: float = 0.0
    down_a: Any = None
    down_dropout: Dropout | None = None

    @property
    def rank(self) -> int:
        return 0 if self.down_a is None else len(self.down_a)

    @property
    def low_width(self) -> int:
        return 0 if self.low is None else self.low.shape[1]


class Switch:
    """For the whole process, since the backward pass has a thread of its own."""

    is_on = True


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    was_on = Switch.is_on
    Switch.is_on = False
    try:
        yield
    finally:
        Switch.is_on = was_on


@functools.cache
def has_bindings() -> bool:
    """Those of torch's own CUDA, whose NVRTC comes with torch."""
    major = str(torch.version.cuda).partition(".")[0]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("cuda-bindings").startswith(f"{major}."):
            return True
    remedy = f"pip install 'cuda-bindings=={major}.*'"
    warnings.warn(f"The matmuls for Hopper need CUDA {major}'s bindings, so cuBLAS's run: {remedy}", stacklevel=2)
    return False


def has_kernels_for(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and is_hopper(x.device) and has_bindings()


def suits(x: Tensor, weights: Iterable[Tensor | None], widths: Iterable[int] = ()) -> bool:
    """Whether the kernels can take these tokens, with those matrices and with others of such widths."""
    if not Switch.is_on or len(x) < FEWEST_TOKENS or not has_kernels_for(x):
        return False
    matrices = [weight for weight in weights if weight is not None]
    sizes = [x.shape[1], *widths, *(size for matrix in matrices for size in matrix.shape)]
    is_aligned = all(matrix.is_contiguous() and not matrix.data_ptr() % 16 for matrix in matrices)
    is_alike = all(matrix.dtype == x.dtype for matrix in matrices)
    return is_aligned and is_alike and not any(size % ALIGNMENT for size in sizes)


def activation_constants(activation: Activation) -> dict[str, float]:
    return {"SLOPE": activation.slope, "CUBIC": activation.cubic}


def gate_and_up(
    x: Tensor, weights: Sequence[Tensor], outs: Sequence[Tensor], adapters: Adapters, activation: Activation
) -> tuple[Tensor, Tensor | None]:
    """Fill `outs` with gate and up, terms included. Returns their activation, and its product with down's `a`.

    Beyond `MAX_RANK`, that product is left to the caller.
    """
    rank = adapters.rank
    thin_rank = rank if rank <= MAX_RANK else 0
    scaled = adapters.low * adapters.scale if rank else None
    hidden = x.new_empty(outs[0].shape)
    down_low = x.new_zeros(len(x), rank, dtype=torch.float32) if thin_rank else None
    left_box = (TILE_ROWS, STEP)
    right_box = (GATE_UP["COLUMNS"] // 2, STEP)
    arguments = [
        *boxes(left_box, x), *boxes(right_box, *weights),
        *boxes(left_box, scaled), *boxes(right_box, adapters.gate_b, adapters.up_b),
        *boxes(OUTPUT_BOX, *outs, hidden),
        adapters.down_a, dropout_struct(adapters.down_dropout), down_low, adapters.low_width - rank,
        *hidden.shape, x.shape[1],
    ]  # fmt: skip
    constants = GATE_UP | activation_constants(activation) | {"DROPOUT": int(bool(adapters.down_dropout))}
    launch(x.device, "gate_up_matmul", arguments, RANK=thin_rank, TERM_DEPTH=adapters.low_width, **constants)
    return hidden, None if down_low is None else down_low.to(x.dtype)


def gate_and_up_backward(
    d_out: Tensor, down_weight: Tensor, outs: Sequence[Tensor], d_outs: Sequence[Tensor], adapters: Adapters,
    d_down_low: Any, sums: Sums | None, activation: Activation,
) -> Tensor | None:  # fmt: skip
    """Fill `d_outs` and add to `sums`, from the gradients of down's output and of its thin product.

    With no `sums` it returns down's input, from which the caller makes the adapters' gradients.
    """
    rank = adapters.rank
    torch.cuda.set_device(d_out.device)  # Autograd's thread may have no CUDA context yet, and the driver needs one.
    lows = (adapters.low[:, :rank], adapters.low[:, -rank:]) if rank else (None, None)
    hidden = d_out.new_empty(outs[0].shape) if rank and sums is None else None
    masked = MaskedTerm()
    if adapters.down_dropout:
        a_transposed = adapters.down_a.T.contiguous()  # The name keeps it alive until the launch.
        masked = MaskedTerm(d_down_low.data_ptr(), a_transposed.data_ptr(), dropout_struct(adapters.down_dropout))
    left_box = (TILE_ROWS, STEP)
    right_box = (STEP // 2, STEP)
    arguments = [
        *boxes(left_box, d_out), *boxes(right_box, down_weight),
        *boxes(left_box, d_down_low), *boxes(right_box, adapters.down_a),
        *boxes(left_box, *outs, *d_outs),
        *boxes((TILE_ROWS, SLICE), *lows, d_down_low), *boxes((STEP, SLICE), adapters.gate_b, adapters.up_b),
        *boxes(left_box, hidden), masked, *(sums or Sums()),
        adapters.low_width, float(adapters.scale), *outs[0].shape, d_out.shape[1],
    ]  # fmt: skip
    constants = GATE_UP_BACKWARD | activation_constants(activation) | {"DROPOUT": int(bool(adapters.down_dropout))}
    launch(
        d_out.device, "gate_up_backward_matmul", arguments, RANK=rank, THIN_PRODUCTS=int(hidden is None), **constants
    )
    return hidden


def best_columns(rows: int, columns: int, blocks: int) -> int:
    """The tile's width that wastes least, since the last wave of tiles takes as long as a full one."""

    def cost(width: int) -> int:
        tiles = 2 * math.ceil(rows / (2 * TILE_ROWS)) * math.ceil(columns / width)
        return math.ceil(tiles / blocks) * (width + TILE_OVERHEAD)

    return min(PROJECT_COLUMNS, key=cost)


def sum_of_products(
    frozen: Sequence[tuple[Tensor, Tensor]], term: tuple[Tensor, Tensor] | None, transposed: bool,
    bias: Tensor | None = None, skip: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Of up to three pairs and the term's. The right factors are depth x columns if they are `transposed`."""
    x, weight = frozen[0]
    out = x.new_empty(len(x), weight.shape[1 if transposed else 0])
    columns = best_columns(len(out), out.shape[1], resident_blocks(x.device))
    left_box = (TILE_ROWS, STEP)
    right_box = (STEP // 2 if transposed else columns // 2, STEP)
    arguments = []
    for left, right in frozen:
        arguments += [*boxes(left_box, left), *boxes(right_box, right), left.shape[1]]
    arguments += [*boxes(left_box, None, None), 0] * (3 - len(frozen))
    low, thin = term or (None, None)
    arguments += [*boxes(left_box, low), *boxes(right_box, thin), *boxes(OUTPUT_BOX, out), bias, skip, *out.shape]
    term_depth = 0 if low is None else low.shape[1]
    constants = PROJECT | {"COLUMNS": columns, "TRANSPOSED": int(transposed), "TERM_DEPTH": term_depth}
    launch(x.device, "summed_matmuls", arguments, **constants)
    return out


def project(x: Tensor, weight: Tensor, term: Term, bias: Tensor | None, skip: Tensor | None) -> Tensor:
    """`x @ weight.T` plus the rest, which is rounded once."""
    return sum_of_products([(x.contiguous(), weight)], (term.low * term.scale, term.b), False, bias, skip)


def input_gradient(d_outs: Sequence[Tensor], weights: Sequence[Tensor], d_low: Tensor | None, stacked: Any) -> Tensor:
    """Of the input that up to three layers share. `d_low` may be None."""
    frozen = [(d_out.contiguous(), weight) for d_out, weight in zip(d_outs, weights, strict=True)]
    return sum_of_products(frozen, None if d_low is None else (d_low, stacked), True)
