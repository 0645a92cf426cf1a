"""Runs and times one part. Repro scripts hold copies of these, so what they use must be in `repro.COPIED` too."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from peftbench.core.clock import mark, seconds_between

from ..compat.compilers import compile_without_dynamo
from ..compat.pytree import tree_leaves


def flat_span(x: Tensor) -> Tensor:
    """All the memory that a tensor's strides reach."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided([reach if x.numel() else 0], [1])


def copy_of(x: Tensor) -> Tensor:
    """Unlike `clone`, it keeps gaps and broadcasts in the strides."""
    return flat_span(x).clone().as_strided(x.shape, x.stride()).detach().requires_grad_(x.requires_grad)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@dataclass
class Call:
    """A part's inputs, and the modes that it runs in."""

    inputs: list[Any]
    device: torch.device
    grad: bool
    autocast: torch.dtype | None
    changed: Sequence[int]  # The inputs that the part writes to.

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad), torch.autocast(self.device.type, self.autocast, bool(self.autocast)):
            yield

    def arguments(self) -> list[Any]:
        """For one call: what the part writes to is a copy."""
        with torch.enable_grad():
            return [
                x.new_empty_strided(x.shape, x.stride()).copy_(x) if place in self.changed else x
                for place, x in enumerate(self.inputs)
            ]

    def written(self, arguments: Sequence[Any]) -> list[Any]:
        return [arguments[place] for place in self.changed]

    def made(self, outputs: Any, arguments: Sequence[Any]) -> list[Any]:
        return tree_leaves(outputs) + self.written(arguments)


@dataclass
class Exercise:
    """A forward pass, and a backward pass if there are `incoming` gradients, by their places in `Call.made`."""

    call: Call
    incoming: dict[int, Tensor]

    @staticmethod
    def of(module: Callable[..., Any], call: Call, places: Iterable[int]) -> "Exercise":
        arguments = call.arguments()
        with call.modes():
            outputs = call.made(module(*arguments), arguments)
        generator = torch.Generator().manual_seed(0)
        incoming = {}
        for place in sorted(places):
            output = outputs[place].detach()
            incoming[place] = torch.randn(output.shape, generator=generator).to(output)
        return Exercise(call, incoming)

    def reference(self, module: Callable[..., Any]) -> list[list[Any]] | None:
        """What `run` makes, or None if it draws random numbers.

        A gradient that is only rounding, such as that of a bias on keys, is `...`. It is known by not following when
        the incoming ones are scaled.
        """
        before = random_state(self.call.device)
        made = self.run(module)
        if not torch.equal(before, random_state(self.call.device)):
            return None
        if self.incoming:
            tripled = Exercise(self.call, {place: 3 * x for place, x in self.incoming.items()})
            _, gradients = made
            _, tripled_gradients = tripled.run(module)
            for place, tripled_gradient in enumerate(tripled_gradients):
                if 0.3 < relative_error(tripled_gradient / 3, gradients[place]) < math.inf:
                    gradients[place] = ...
        return made

    def run(self, function: Callable[..., Any], note: Callable[[], Any] = lambda: None) -> list[list[Any]]:
        """Returns what each pass made. `note` is called before, between and after the passes."""
        arguments = self.call.arguments()
        leaves = [x for x in self.call.inputs if isinstance(x, Tensor) and x.requires_grad]
        with self.call.modes():
            note()
            outputs = function(*arguments)
            note()
        made = [self.call.made(outputs, arguments)]
        if self.incoming:
            ends = [made[0][place] for place in self.incoming]
            made.append(list(torch.autograd.grad(ends, leaves, list(self.incoming.values()), materialize_grads=True)))
            note()
        return [[x.detach() if isinstance(x, Tensor) else x for x in tensors] for tensors in made]

    def time(self, function: Callable[..., Any], rounds: int) -> list[list[float]]:
        """Each pass's seconds in each round. As in a step, the host does not wait for a GPU between passes."""
        marks: list[Any] = []
        self.run(function)
        for _ in range(rounds):
            self.run(function, lambda: marks.append(mark(self.call.device)))
        synchronize(self.call.device)
        gaps = [seconds_between(start, end) for start, end in itertools.pairwise(marks)]
        marks_a_round = len(marks) // rounds  # The last gap of a round is not a pass.
        return [gaps[start::marks_a_round] for start in range(marks_a_round - 1)]


def worst_error(found: list[Any], wanted: list[Any]) -> float:
    """The largest relative L2 error of a tensor."""
    return max((relative_error(one, other) for one, other in zip(found, wanted, strict=True)), default=0.0)


def relative_error(value: Any, wanted: Any) -> float:
    """It is infinite where only one of the two is finite. Anything matches `...`."""
    if not isinstance(wanted, Tensor):
        return 0.0 if wanted is ... or value == wanted else math.inf
    if value.shape != wanted.shape:
        return math.inf
    same = (value == wanted) | (value.isnan() & wanted.isnan())
    dtype = torch.promote_types(wanted.dtype, torch.float32)
    gap = torch.where(same, 0, value.to(dtype) - wanted.to(dtype)).norm().item()
    counts = wanted.isfinite() & (wanted.to(dtype).abs() < 1e18)  # A mask's values would hide any error.
    size = torch.where(counts, wanted.to(dtype), 0).norm().item()
    if gap == 0:
        return 0.0
    if size == 0 or math.isnan(gap / size):
        return math.inf
    return gap / size


def by_inductor(module: torch.fx.GraphModule, call: Call) -> Any:
    """As Thunder's backend calls it, with no second trip through dynamo."""
    with call.modes():
        return compile_without_dynamo(copy.deepcopy(module), call.arguments())
