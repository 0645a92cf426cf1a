"""Measures each part under each executor, and the whole step under each backend."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from peftbench.core.clock import mark, seconds_between
from peftbench.core.errors import first_line
from peftbench.core.flags import Json

from .capture import Graph, Part, main_device
from .timing import Exercise, by_inductor, synchronize, worst_error

EXECUTORS = ("eager", "inductor", "thunder")
PASSES = ("forward", "backward")
TURNS = 4  # The executors take turns, so that a card that heats up slows them alike.
MOST_ROUNDS = 250  # In a turn.
TOLERANCES = {False: 1e-3, True: 0.1}  # Past these, by whether it has 16-bit values, a part is wrong, not rounded.


def statistics_of(seconds: list[float]) -> Json:
    from pytest_benchmark.stats import Stats

    found = Stats()
    for value in seconds:
        found.update(value)
    return found.as_dict() | {"iterations": 1, "data": seconds}


def failure_text(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {first_line(cause)}"


def clock(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()


def peaks(exercise: Exercise, function: Callable[..., Any]) -> list[int | None]:
    """Each pass's peak, over what was allocated before the forward pass."""
    device, found = exercise.call.device, []
    if device.type != "cuda":
        return [None] * len(PASSES)

    def note() -> None:
        found.append((torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)))
        torch.cuda.reset_peak_memory_stats(device)

    exercise.run(function, note)
    return [peak - found[0][0] for _, peak in found[1:]]


def host_seconds(exercise: Exercise, function: Callable[..., Any]) -> list[float]:
    """How long the host takes to launch each pass on an idle GPU."""
    moments: list[float] = []
    synchronize(exercise.call.device)
    exercise.run(function, lambda: moments.append(time.perf_counter()))
    return [end - start for start, end in itertools.pairwise(moments)]


class Trial:
    """One part under one executor."""

    def __init__(self, part: Part, executor: str, exercise: Exercise, wanted: list[list[Any]] | None) -> None:
        self.exercise, self.failure = exercise, None
        self.passes: dict[str, Json] = {}
        self.seconds: list[list[float]] = [[] for _ in part.calls]
        self.launches: list[list[float]] = []  # For each turn on a GPU, each pass's time on the host.
        counters, now = torch._dynamo.utils.counters["inductor"], functools.partial(clock, part.call.device)
        hits, moments = counters["fxgraph_cache_hit"], [now()]
        try:
            ready: dict[str, Any] = {"eager": part.module, "thunder": part.jitted}
            self.function = ready[executor] if executor in ready else by_inductor(part.module, part.call)
            made = exercise.run(self.function, lambda: moments.append(now()))
            ends = moments[2:]  # Of each pass. Inductor compiles before the first pass begins.
            self.first = [end - start for start, end in itertools.pairwise([moments[0], *ends])]
            errors = list(map(worst_error, made, wanted)) if wanted else [None] * len(made)
            del made
            for name, error, peak in zip(PASSES, errors, peaks(exercise, self.function), strict=False):
                self.passes[name] = {"error": error, "peak_allocated_bytes": peak}
            self.round_seconds = sum(seconds for [seconds] in exercise.time(self.function, 1))
        except Exception as error:  # A compiler can fail in any way.
            in_backward = len(moments) == 3 and "backward" in part.calls
            self.failure = failure_text(error) + " (in the backward pass)" * in_backward
        self.compiles, self.cache_hits = executor != "eager", counters["fxgraph_cache_hit"] - hits

    def take_turn(self, seconds: float) -> None:
        rounds = min(max(math.ceil(seconds / self.round_seconds), 2), MOST_ROUNDS)
        for kept, new in zip(self.seconds, self.exercise.time(self.function, rounds), strict=True):
            kept += new
        if self.exercise.call.device.type == "cuda":
            self.launches.append(host_seconds(self.exercise, self.function))

    def result(self, part: Part, tolerance: float) -> Json:
        if self.failure:
            return {"status": "failed", "error": self.failure, "step_seconds": None, "passes": {}}
        hosts = list(map(statistics.median, zip(*self.launches, strict=True))) or [None] * len(self.passes)
        for figures, seconds, first, host in zip(self.passes.values(), self.seconds, self.first, hosts, strict=True):
            figures |= {"stats": statistics_of(seconds), "host_seconds": host}
            figures["compile_seconds"] = max(first - statistics.median(seconds), 0.0) * self.compiles
        worst = max(figures["error"] or 0 for figures in self.passes.values())
        return {
            "status": "wrong" if worst > tolerance else "ok",
            "error": f"It is {worst:.1e} from eager, and the bound is {tolerance:g}" if worst > tolerance else None,
            "step_seconds": sum(part.calls[name] * one["stats"]["median"] for name, one in self.passes.items()),
            "cache_hits": self.cache_hits,
            "passes": self.passes,
        }


def has_16_bits(part: Part) -> bool:
    values = [node.meta.get("example_value") for node in part.module.graph.nodes] + part.call.inputs
    return any(isinstance(x, Tensor) and x.is_floating_point() and x.element_size() <= 2 for x in values)


def executor_of(part: str, backend: str) -> str:
    """What runs the part of this name. Thunder's backend gives some parts to inductor."""
    return "inductor" if backend == "thunder" and part.startswith("inductor") else backend


def measure_part(part: Part, baseline: str, seconds: float) -> Json:
    logger.info(f"Timing {part.label}")
    exercise = Exercise.of(part.module, part.call, part.differentiated)
    wanted = exercise.reference(part.module)
    trials = {name: Trial(part, name, exercise, wanted) for name in EXECUTORS}
    working = [trial for trial in trials.values() if not trial.failure]
    for turn in range(TURNS):
        for trial in working[:: -1 if turn % 2 else 1]:
            trial.take_turn(seconds / TURNS)
    results = {name: trial.result(part, TOLERANCES[has_16_bits(part)]) for name, trial in trials.items()}
    right = {name: result["step_seconds"] for name, result in results.items() if result["status"] == "ok"}
    used = executor_of(part.name, baseline)
    fastest = min(right, key=right.__getitem__, default=None)
    return {
        "graph": part.graph,
        "name": part.name,
        "label": part.label,
        "twins": part.twins,
        "operations": sum(node.op.startswith("call") for node in part.module.graph.nodes),
        "inputs": list(map(describe, part.call.inputs)),
        "split_reasons": part.reasons,
        "draws_random_numbers": wanted is None,
        "calls": dict(part.calls),
        "used": used,
        "fastest": fastest,
        "gain_seconds": right[used] - min(right.values()) if used in right else None,
        "executors": results,
    }


def describe(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return repr(x)
    dtype = str(x.dtype).removeprefix("torch.")
    return {"shape": list(x.shape), "stride": list(x.stride()), "dtype": dtype, "requires_grad": x.requires_grad}


def whole(graph: Graph, backend: str) -> Callable[..., Any]:
    assert graph.call is not None
    if backend == "inductor":
        return by_inductor(graph.module, graph.call)
    return graph.by_thunder if backend == "thunder" else graph.module


def measure_step(
    step: Callable[[], Any], graphs: list[Graph], backend: str, parts: list[Json], counts: tuple[int, int]
) -> Json:
    """The step with every graph run by one backend, beside the sum of its parts. `counts` are warm-up and timed."""
    logger.info(f"Timing the step under {backend}")
    device = main_device(graph.device for graph in graphs)
    times = [part["executors"][executor_of(part["name"], backend)]["step_seconds"] for part in parts]
    found = {"seconds": None, "parts_seconds": None if None in times else sum(times), "share": None, "error": None}
    try:
        for graph in graphs:
            graph.run = whole(graph, backend)
        marks = []
        for _ in range(sum(counts)):
            step()
            marks.append(mark(device))
        synchronize(device)
    except Exception as error:
        return found | {"error": failure_text(error)}
    seconds = statistics.median(map(seconds_between, marks[counts[0] - 1 :], marks[counts[0] :]))
    return found | {"seconds": seconds, "share": found["parts_seconds"] and found["parts_seconds"] / seconds}
