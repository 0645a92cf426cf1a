"""Runs and times one part. Repro scripts hold a copy of these functions, so they use nothing else of the project."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from peftbench.core.clock import mark, seconds_between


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
        arguments, random = call.arguments(), torch.Generator().manual_seed(0)
        with call.modes():
            outputs = call.made(module(*arguments), arguments)
        return Exercise(
            call,
            {at: torch.randn(outputs[at].shape, generator=random).to(outputs[at].detach()) for at in sorted(places)},
        )

    def reference(self, module: Callable[..., Any]) -> list[list[Any]] | None:
        """What `run` makes, or None if it draws random numbers.

        A gradient that is only rounding, such as that of a bias on keys, is `...`. It is known by not following when
        the incoming ones are scaled.
        """
        before, made = random_state(self.call.device), self.run(module)
        if not torch.equal(before, random_state(self.call.device)):
            return None
        if self.incoming:
            scaled = Exercise(self.call, {place: 3 * x for place, x in self.incoming.items()}).run(module)
            pairs = zip(made[1], scaled[1], strict=True)
            made[1] = [... if 0.3 < worst_error([again / 3], [x]) < math.inf else x for x, again in pairs]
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
        gaps, size = [seconds_between(*pair) for pair in itertools.pairwise(marks)], len(marks) // rounds
        return [gaps[start::size] for start in range(size - 1)]


def worst_error(found: list[Any], wanted: list[Any]) -> float:
    """The largest relative L2 error of a tensor. It is infinite where only one of the two is finite."""
    worst = 0.0
    for one, other in zip(found, wanted, strict=True):
        if not isinstance(other, Tensor):
            error = 0.0 if other is ... or one == other else math.inf
        elif one.shape != other.shape:
            error = math.inf
        else:
            same = (one == other) | (one.isnan() & other.isnan())
            kind = torch.promote_types(other.dtype, torch.float32)
            gap = torch.where(same, 0, one.to(kind) - other.to(kind)).norm().item()
            counts = other.isfinite() & (other.to(kind).abs() < 1e18)  # A mask's values would hide any error.
            size = torch.where(counts, other.to(kind), 0).norm().item()
            error = gap / size if size else gap and math.inf
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def by_inductor(module: torch.fx.GraphModule, call: Call) -> Any:
    """As Thunder's backend calls it, with no second trip through dynamo."""
    with call.modes():
        return torch._inductor.compile(copy.deepcopy(module), call.arguments())
