"""Packed rows for linear attention by the gated delta rule, as in Qwen3.5, with or without flash-linear-attention.

The family's own code still runs. Its convolution is kept inside each document, and its state is made to decay to
nothing at each document's first token. No shape depends on the documents, so a compiled step stays compiled.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

CONVOLUTION = "causal_conv1d_fn"  # The names of two functions in the family's module.
DELTA_RULE = "torch_chunk_gated_delta_rule"
DOCUMENTS = "document_numbers"  # The keyword that takes them there.
# Logarithms of the decay at a document's start.
FORGETTING = -20.0  # It leaves less than float32's rounding. A lower one would cost the running sums their precision.
FORGETTING_ALL = -128.0  # Its exponential is zero in float32.


def number_documents(rows: int, length: int, inputs: dict[str, Any], device: torch.device) -> Tensor:
    """Each token's document, in rising numbers along a row, from a block's or a decoder's keyword inputs."""
    starts = inputs.get("cu_seq_lens_q")
    positions = inputs.get("position_ids")
    if starts is not None:
        tokens = torch.arange(rows * length, dtype=starts.dtype, device=device)
        return torch.bucketize(tokens, starts, right=True, out_int32=True).view(rows, length)
    if positions is None:
        return torch.zeros(rows, length, dtype=torch.int32, device=device)
    return (positions == 0).expand(rows, length).cumsum(1, dtype=torch.int32)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, documents: Tensor) -> Tensor:
    """`x` is rows x channels x length, and `weight` channels x taps."""
    length = x.shape[2]
    taps = weight.shape[1]
    padded = F.pad(x, (taps - 1, 0))
    padded_documents = F.pad(documents, (taps - 1, 0))
    total: Any = 0.0 if bias is None else bias[:, None].float()
    for tap in range(taps):
        reaches = padded_documents[:, None, tap : tap + length] == documents[:, None]
        total = total + padded[:, :, tap : tap + length] * reaches * weight[:, tap, None].float()
    return (ACT2FN[activation](total) if activation else total).to(x.dtype)


def convolution_by_document(
    stock: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None = None, **settings: Any
) -> Tensor:
    if DOCUMENTS not in settings:
        return stock(x, weight, bias, **settings)
    return convolve(x, weight, bias, settings.get("activation"), settings[DOCUMENTS])


def delta_rule_by_document(
    stock: Callable[..., Any], *heads: Tensor, g: Tensor, forgetting: float = FORGETTING, **settings: Any
) -> Any:
    if DOCUMENTS in settings:
        documents = settings.pop(DOCUMENTS)
        is_first = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0))
        g = g.masked_fill(is_first[:, :, None], forgetting)
        settings["cu_seqlens"] = None
    return stock(*heads, g=g, **settings)


def families_of(layers: Iterable[nn.Module]) -> list[Any]:
    """The Python modules of these layers' classes, where they have both functions."""
    modules = {sys.modules[type(layer).__module__] for layer in layers}
    return [module for module in modules if hasattr(module, CONVOLUTION) and hasattr(module, DELTA_RULE)]


@functools.cache
def extend_family(family: Any) -> None:
    """Calls without our keyword go on as before."""
    setattr(family, CONVOLUTION, functools.partial(convolution_by_document, getattr(family, CONVOLUTION)))
    setattr(family, DELTA_RULE, functools.partial(delta_rule_by_document, getattr(family, DELTA_RULE)))


def keep_documents_apart(decoder: nn.Module, layers: Iterable[nn.Module]) -> None:
    """A document starts where the decoder's `position_ids` are zero."""

    def add_documents(_decoder: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
        positions = inputs.get("position_ids")
        if positions is None:
            return None
        return args, inputs | {DOCUMENTS: (positions == 0).cumsum(1)}

    for family in families_of(layers):
        extend_family(family)
    decoder.register_forward_pre_hook(add_documents, with_kwargs=True)


@contextlib.contextmanager
def replacing(layers: Iterable[nn.Module], name: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """For a while, the families' function of that name is what `make` makes of it."""
    stock = {family: getattr(family, name) for family in families_of(layers)}
    try:
        for family, function in stock.items():
            setattr(family, name, make(function))
        yield
    finally:
        for family, function in stock.items():
            setattr(family, name, function)


def with_constant_decays(layers: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """For a search for leaks. Otherwise rounding errors would reach an earlier document through the decays."""

    def call(stock: Callable[..., Any], *heads: Tensor, g: Tensor, **settings: Any) -> Any:
        return stock(*heads, g=g.detach(), forgetting=FORGETTING_ALL, **settings)

    return replacing(layers, DELTA_RULE, lambda stock: functools.partial(call, stock))
