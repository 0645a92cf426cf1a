"""A log of every allocation and release in a step, and the peaks that follow from it."""

import contextlib
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from peftbench.addons import DryRun
from peftbench.core.parallel.sharding import FakeCollectives, use_collectives

from ..compat.fake_tensors import (
    TorchDispatchMode,
    local_storage,
    watching_resizes,
    workspace_bytes,
    writes_an_argument,
)
from .meter import Meter

COMPONENTS = ("weights", "gradients", "optimizer", "gathered", "activations", "logits")
WEIGHTS, GRADIENTS, OPTIMIZER, GATHERED, ACTIVATIONS, LOGITS = range(len(COMPONENTS))
HOST = None  # In place of a component, for memory that is not the GPU's.
ALIGNMENT = 512  # Of CUDA's caching allocator.
Peaks = dict[Any, Any]  # For each stretch of a step, the bytes of each component at its highest point.


@dataclass
class Allocation:
    number: int
    size: int = 0


def tensors_in(tree: Any) -> list[Tensor]:
    """Operators take and give no other containers than these."""
    if isinstance(tree, (list, tuple)):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return [tree] if isinstance(tree, Tensor) else []


class Ledger(TorchDispatchMode):
    """Logs every allocation and release. Which component a storage belongs to may be learnt later."""

    def __init__(self, vocabulary: int | None) -> None:
        super().__init__()
        self.vocabulary = vocabulary  # Tensors of this width are logits.
        self.live: dict[int, Allocation] = {}  # By a storage's id.
        self.components: list[int | None] = []  # By an allocation's number.
        self.changes: list[tuple[int, int]] = []  # An allocation's number, and the bytes that it gained.
        self.stretches: list[tuple[int, list[Any]]] = []  # Where in `changes` each begins, and its names.
        self.seen: Counter[Any] = Counter()
        self.meter = Meter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It calls again with the shards.
        output = function(*args, **kwargs or {})
        outputs = tensors_in(output)
        for tensor in outputs:
            is_logits = tensor.shape[-1:] == (self.vocabulary,)
            component = LOGITS if is_logits else ACTIVATIONS
            self.note(tensor.untyped_storage(), HOST if tensor.device.type == DryRun.HOST else component)
        if size := workspace_bytes(function, args):
            self.note_workspace(size)
        if outputs or writes_an_argument(function):
            self.meter.count_operator(function, tensors_in([args, *(kwargs or {}).values()]), outputs)
        return output

    def note(self, storage: Any, component: int | None) -> int:
        """Log the storage's present size, and return its number. Only a new storage gets the component."""
        key = id(storage)
        if key not in self.live:
            self.live[key] = Allocation(len(self.components))
            self.components.append(component)
            weakref.finalize(storage, self.release, key)
        allocation = self.live[key]
        size = ALIGNMENT * math.ceil(storage.nbytes() / ALIGNMENT)
        if size != allocation.size:
            self.changes.append((allocation.number, size - allocation.size))
            allocation.size = size
        return allocation.number

    def note_workspace(self, size: int) -> None:
        """It lives only while its operator runs."""
        number = len(self.components)
        self.components.append(ACTIVATIONS)
        self.changes += [(number, size), (number, -size)]

    def release(self, key: int) -> None:
        allocation = self.live.pop(key)
        self.changes.append((allocation.number, -allocation.size))

    def assign_storage(self, storage: Any, component: int | None) -> None:
        """It counts as this component for its whole life, also before now."""
        number = self.note(storage, component)
        self.components[number] = component

    def assign(self, tensors: Iterable[Tensor], component: int | None) -> None:
        for tensor in tensors:
            self.assign_storage(local_storage(tensor), component)

    def begin(self, *names: Any) -> None:
        """Start a stretch. Its names are made unique by the number of times that they came before."""
        self.seen.update(names)
        unique_names = [(*name, self.seen[name]) for name in names]
        self.stretches.append((len(self.changes), unique_names))

    def held_bytes(self) -> np.ndarray:
        """A row for each change: what each component holds after it."""
        gains = np.zeros((len(self.changes), len(COMPONENTS)), dtype=np.int64)
        for row, (number, gain) in enumerate(self.changes):
            component = self.components[number]
            if component is not HOST:
                gains[row, component] = gain
        return gains.cumsum(0)

    def take_peaks(self) -> Peaks:
        """Those of the stretches that began since the last call."""
        held = self.held_bytes()
        peaks: Peaks = {}
        for (start, names), (end, _) in itertools.pairwise([*self.stretches, (len(held), [])]):
            rows = held[start - 1 : end]  # The first is what the stretch began with.
            highest = rows[rows.sum(1).argmax()]
            peaks |= dict.fromkeys(names, highest)
        self.stretches.clear()
        self.seen.clear()
        return peaks

    @contextlib.contextmanager
    def watching_fsdp(self, simulated: nn.Module | None = None) -> Iterator[None]:
        """FSDP2 fills and frees gathered weights by resizing storages, and has its collectives make its buffers.

        `simulated` is the root module of a simulated rank. It gets this ledger's collectives, and keeps them.
        """
        if simulated is not None:
            use_collectives(simulated, LoggedCollectives(self))
        with watching_resizes(lambda storage: self.assign_storage(storage, GATHERED)):
            yield


class LoggedCollectives(FakeCollectives):
    """They move no data, and tell a ledger what each of FSDP2's buffers is for."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def allocate(self, size: Sequence[int], **settings: Any) -> Tensor:
        buffer = super().allocate(size, **settings)
        self.ledger.assign([buffer], GATHERED)
        return buffer

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.ledger.meter.count_kernel("collective", [output_tensor, input_tensor])
        is_reduce_scatter = len(output_tensor) < len(input_tensor)
        if is_reduce_scatter:  # The sharded gradients are views of its output.
            self.ledger.assign([output_tensor], GRADIENTS)
