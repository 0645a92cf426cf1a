"""Keep what blocks save for the backward pass in host memory, and copy it beside the compute.

A block's tensors leave while the next block runs forward, and return while the next block runs backward. The last
block's stay, since they are needed at once.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor, nn

SMALLEST_BYTES = 1024  # A copy of less takes longer to launch than it is worth.


@dataclass
class Held:
    """One storage, as bytes, which any number of saved tensors may view."""

    on_device: Tensor | None
    on_host: Tensor | None = None


class Parcel:
    """What one call of one block saved. The saved tensors own its storages, which go as the backward pass ends them."""

    def __init__(self, block: nn.Module, stream: Any, before: "Parcel | None") -> None:
        self.stream, self.before = stream, before
        weights = itertools.chain(block.parameters(), block.buffers())
        self.weights = {
            tensor.untyped_storage().data_ptr() for tensor in weights if type(tensor) in (Tensor, nn.Parameter)
        }
        self.held: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()
        self.away, self.copied = False, None

    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) is not Tensor or tensor.is_cuda != (self.stream is not None):
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage.nbytes() < SMALLEST_BYTES or storage.data_ptr() in self.weights:
            return tensor.detach()
        whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        held = self.held.setdefault(storage.data_ptr(), Held(whole))
        return held, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def unpack(self, packed: Any) -> Tensor:
        self.fetch()
        self.wait()
        if self.before is not None:
            self.before.fetch()
        if isinstance(packed, Tensor):
            return packed
        held, dtype, view = packed
        return held.on_device.new_empty(0, dtype=dtype).set_(held.on_device.untyped_storage(), *view)

    def copy(self, pairs: list[tuple[Any, Any]]) -> None:
        """Tensors are made and dropped on the compute stream alone, so the allocator need not know of this one."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self.copied = self.stream and self.stream.record_event()

    def wait(self) -> None:
        if self.copied is not None:
            torch.cuda.current_stream().wait_event(self.copied)
            self.copied = None

    def send(self, kept_bytes: int) -> int:
        """Only once the block is done, since a kernel may still write to what it saved. Returns the bytes.

        `kept_bytes` is what the host's allocator has left from earlier passes. It rounds sizes up to powers of two.
        """
        items: list[Any] = list(self.held.values())
        size = sum(held.on_device.nbytes for held in items)
        if size > kept_bytes and 2 * size > psutil.virtual_memory().available:
            raise MemoryError("the host has no room for more of --activation-offload")
        for held in items:
            held.on_host = torch.empty_like(held.on_device, device="cpu", pin_memory=self.stream is not None)
        self.copy([(held.on_host, held.on_device) for held in items])
        return size

    def release(self) -> None:
        self.wait()
        self.away = True
        for held in self.held.values():
            held.on_device = None

    def fetch(self) -> None:
        if self.away:
            self.away, items = False, list[Any](self.held.values())
            for held in items:
                held.on_device = torch.empty_like(held.on_host, device=self.stream.device if self.stream else "cpu")
            self.copy([(held.on_device, held.on_host) for held in items])


class Offloader:
    """Wraps each block's `forward`, outside any checkpointing or compilation."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks = blocks
        self.stream: Any = None
        self.latest: Parcel | None = None
        self.sent_bytes = self.most_bytes = 0  # In this pass, and in the largest.
        for block in blocks:
            block.forward = functools.partial(self.run, block, block.forward)

    def run(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if block is self.blocks[0]:
            self.latest, self.sent_bytes = None, 0
        if self.stream is None and next(block.parameters()).is_cuda:
            self.stream = torch.cuda.Stream()
        parcel = Parcel(block, self.stream, self.latest)
        with torch.autograd.graph.saved_tensors_hooks(parcel.pack, parcel.unpack):
            output = forward(*args, **kwargs)
        if self.latest is not None:
            self.latest.release()
        self.latest = None if block is self.blocks[-1] else parcel
        self.sent_bytes += parcel.send(self.most_bytes - self.sent_bytes) if self.latest else 0
        self.most_bytes = max(self.most_bytes, self.sent_bytes)
        return output
