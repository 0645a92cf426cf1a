"""DDP in a CUDA graph: the ranks average their gradients after the backward pass, with no wrapper around the model.

torch's DistributedDataParallel rebuilds its buckets, and takes 11 steps before it can be recorded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat.pytorch import copy_each

SLICE_BYTES = 256 * 2**20  # Of one all-reduce. Most adapters fit in one, and a full fine-tune needs no second copy.


def in_slices(gradients: list[Tensor], most_elements: int) -> Iterator[list[Tensor]]:
    """Views of them all, in order, in lists of one dtype and a limited size. A large one is cut between its rows."""
    views: list[Tensor] = []
    elements = 0
    for gradient in map(torch.atleast_1d, gradients):
        rows = max(1, most_elements * len(gradient) // max(1, gradient.numel()))
        for view in gradient.split(rows):
            if views and (elements + view.numel() > most_elements or view.dtype != views[0].dtype):
                yield views
                views = []
                elements = 0
            views.append(view)
            elements += view.numel()
    if views:
        yield views


def average_slice(views: list[Tensor], dtype: torch.dtype) -> None:
    sizes = [view.numel() for view in views]
    flat = views[0].new_empty(sum(sizes), dtype=dtype)
    places = [place.view_as(view) for place, view in zip(flat.split(sizes), views, strict=True)]
    copy_each(places, views)
    flat.div_(dist.get_world_size())
    dist.all_reduce(flat)
    copy_each(views, places)


@torch.no_grad()
def average_gradients(root: nn.Module, dtype: torch.dtype) -> None:
    """In place, and summed in `dtype`. A missing gradient is refused later, but all ranks must send as much."""
    trained = [weight for weight in root.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in trained]
    gradients.sort(key=lambda gradient: str(gradient.dtype))
    for views in in_slices(gradients, SLICE_BYTES // dtype.itemsize):
        average_slice(views, dtype)


@contextlib.contextmanager
def averaging_afterwards(root: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    yield
    average_gradients(root, dtype)
