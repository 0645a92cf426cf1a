"""Probes of whether a document is computed as it would be alone, whatever its row's width and its place in it."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from .data.batches import Batch, Data
from .errors import InputError
from .flags import Json
from .hook_pass import pass_for_hooks
from .model.flops import attention_modules
from .model.structure import base_of, find_blocks
from .options import Options
from .parallel.world import World
from .result import Report
from .trainer import Trainer

FEWEST_PROBED = 8  # Tokens. In a shorter document, positions hardly matter.
MOST_PROBED = 32
MOST_ROWS = 16  # A recurrent layer pads each short row to a whole chunk.
COPY_LENGTH = 15  # Odd, so that copies lie across the edges of chunks and tiles.

Visit = Callable[[nn.Module, Tensor], None]


def probe_tolerance(options: Options, whole_blocks: bool) -> float:
    """A few times what rounding does in one block, or in its attention alone."""
    if options.fp8:
        return 0.1
    if options.dtype == options.adapter_dtype == "float32":
        return 1e-3
    return 0.03 if whole_blocks else 0.01


def attention_layers(model: Any, options: Options) -> list[nn.Module]:
    """They show a change before the residual dilutes it. But a hook there would send a fused block to stock code."""
    if options.kernels not in ("stock", "liger"):
        return []
    return [part for block in find_blocks(model) for part in attention_modules(block) if part is not block]


def visit_layers(
    trainer: Trainer, layers: list[nn.Module], batch: Batch, options: Options, on_input: Visit, on_output: Visit
) -> None:
    """A pass without dropout, which shows the first row's hidden states before and after each layer."""

    def show(visit: Visit, layer: nn.Module, hidden: Any) -> None:
        if isinstance(hidden, Tensor) and hidden.ndim > 2 and hidden.shape[:2] == batch.input_ids.shape:
            visit(layer, hidden[0])

    def before(layer: nn.Module, args: Any, kwargs: Json) -> None:
        show(on_input, layer, args[0] if args else kwargs.get("hidden_states"))

    def after(layer: nn.Module, _args: Any, output: Any) -> None:
        show(on_output, layer, output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as stack:
        stack.callback(trainer.model.train, trainer.model.training)
        trainer.model.eval()
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(after))
        pass_for_hooks(trainer, batch, options.loss == "chunked")


def copy_errors(copies: Tensor, wanted: Tensor) -> list[float]:
    """The relative error of each copy's median token. Rounding alone can send a few tokens to other experts."""
    wanted = wanted.flatten(1).float()
    distances = (copies.flatten(2).float() - wanted).norm(dim=-1)
    errors = (distances / wanted.norm(dim=-1)).nan_to_num(nan=0.0)
    return errors.median(dim=-1).values.tolist()


def probe_tokens(length: int, data: Data, seed: int) -> Any:
    """A longer document begins with the shorter."""
    return (3 + 41 * seed + np.arange(length)) % data.vocabulary


def errors_from_place(trainer: Trainer, data: Data, world: World, layers: list[nn.Module], seed: int) -> list[float]:
    """Fill a packed row with copies of one document, and hold each to the first.

    Each layer gets the first copy's input for all of them, so rounding cannot build up from layer to layer.
    """
    width = data.options.seq_length
    length = max(2, min(COPY_LENGTH, width // 2))
    count = width // length
    errors = [0.0]

    def copies(hidden: Tensor) -> Tensor:
        return hidden[: count * length].unflatten(0, (count, length))

    def make_alike(_layer: nn.Module, hidden: Tensor) -> None:
        copies(hidden)[1:] = hidden[:length].clone()

    def compare(_layer: nn.Module, hidden: Tensor) -> None:
        errors.extend(copy_errors(copies(hidden), hidden[:length]))

    batch = data.collate([[probe_tokens(length, data, seed)] * count], 1, world.device)
    visit_layers(trainer, layers, batch, data.options, make_alike, compare)
    return errors


def errors_from_width(trainer: Trainer, data: Data, world: World, length: int, width: int, seed: int) -> list[float]:
    """Hold the first tokens of a row of `width` to those of a row of `length`.

    The short row is repeated, so that its matmuls round more alike. Each layer gets the same input in
    both passes.
    """
    compared = min(length, MOST_PROBED)
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    repeated = set()  # A layer that runs twice in a pass has no one input.
    errors = [0.0]

    def keep(kept: dict[nn.Module, Tensor], layer: nn.Module, hidden: Tensor) -> None:
        if layer in kept:
            repeated.add(layer)
        kept[layer] = hidden[:compared].clone()

    def make_alike(layer: nn.Module, hidden: Tensor) -> None:
        if layer in inputs and layer not in repeated:
            hidden[:compared] = inputs[layer]

    def compare(layer: nn.Module, hidden: Tensor) -> None:
        if layer in inputs and layer in outputs and layer not in repeated:
            errors.extend(copy_errors(hidden[None, :compared], outputs[layer]))

    def rows_of(size: int) -> Batch:
        document = probe_tokens(size, data, seed)
        row = [document] if data.packs else document
        rows = [row] * min(width // size, MOST_ROWS)
        return replace(data, widths=[], most_documents=1).collate(rows, 1, world.device)

    layers = [*find_blocks(trainer.model), *attention_layers(trainer.model, data.options)]
    keep_input = functools.partial(keep, inputs)
    keep_output = functools.partial(keep, outputs)
    visit_layers(trainer, layers, rows_of(length), data.options, keep_input, keep_output)
    visit_layers(trainer, layers, rows_of(width), data.options, make_alike, compare)
    return errors


def finds_fault(probe: Callable[[int], list[float]], tolerance: float, world: World) -> bool:
    """Whether, on any rank, two documents go wrong at the same spot. One may by chance, where attention is sharp."""
    first = probe(0)
    if max(world.gather(max(first))) <= tolerance:
        return False
    in_both = max(map(min, first, probe(1)))
    return max(world.gather(in_both)) > tolerance


def widest_gaps(data: Data) -> list[tuple[int, int]]:
    """The lengths of the documents that are farthest from what surrounds them, each with the length of that."""
    lengths = sorted(set(data.lengths))
    if data.packs:  # Positions start anew, so the longest document sets the highest.
        gaps = [(lengths[0], lengths[-1])]
    elif data.options.mbs > 1:
        gaps = [(lengths[0], max(data.widths or lengths))]
    else:
        narrower = [0, *data.widths]
        shortest = [lengths[min(bisect.bisect(lengths, edge), len(lengths) - 1)] for edge in narrower]
        gaps = list(zip(shortest, data.widths, strict=False))
    probed = [(max(length, FEWEST_PROBED), width) for length, width in gaps]
    return [(length, width) for length, width in probed if length < width]


def probe_rows(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    """Refuses packing where a document's place matters, and warns where its row's width does."""
    options = data.options
    if options.simulate_world_size:  # Its loss means nothing.
        return
    name = type(base_of(trainer.model)).__name__
    attention = attention_layers(trainer.model, options)
    by_place = functools.partial(errors_from_place, trainer, data, world, attention or find_blocks(trainer.model))
    if data.packs and finds_fault(by_place, probe_tolerance(options, whole_blocks=not attention), world):
        raise InputError(
            f"{name} computes a document differently by its place in a packed row, as happens where attention's "
            "temperature follows that place. Use --var-seq-length instead of --packing."
        )
    gaps, *_ = world.gather(widest_gaps(data))  # A pass may communicate, so every rank makes the same ones.
    for length, width in gaps:
        by_width = functools.partial(errors_from_width, trainer, data, world, length, width)
        if finds_fault(by_width, probe_tolerance(options, whole_blocks=True), world):
            beside = f"packed with one of {width}" if data.packs else f"padded to {width}"
            report.warn(
                "loss_depends_on_padding",
                f"{name} computes a document of {length} tokens differently when it is {beside}, as happens where "
                "rotary factors follow the length. Speed and memory hold. For the loss of each document alone, run "
                "eager with --var-seq-length and --mbs 1, or shorten --seq-length.",
            )
            return
