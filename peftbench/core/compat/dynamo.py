"""dynamo's settings, counters and errors, all of which are private."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def fresh_dynamo(recompile_limit: int, for_thunder: bool) -> Iterator[None]:
    """With empty caches and counters, and with every fallback to eager turned into an error."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    settings = {
        "recompile_limit": recompile_limit,
        "fail_on_recompile_limit_hit": True,  # Otherwise the remaining blocks run in eager.
        "suppress_errors": False,
        "optimize_ddp": False,  # It would cut graphs at DDP's buckets.
        "use_lazy_graph_module": not for_thunder,  # Thunder trips on them from torch 2.13.
    }
    with torch._dynamo.config.patch(settings):
        yield


def recompile_limit_error() -> type[Exception]:
    return torch._dynamo.exc.FailOnRecompileLimitHit


def declined_graph_error() -> type[Exception]:
    """By this a backend has dynamo run a frame in eager, as inductor does for bfloat16 before Ampere."""
    return torch._dynamo.exc.SkipFrame


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def dynamo_graph_count() -> int:
    """Of the whole process, so it also counts the graphs that a Thunder executor gives to torch.compile."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def inductor_cache_hits() -> int:
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]


def graph_break_reasons() -> list[str]:
    return [text.strip().splitlines()[0] for text in torch._dynamo.utils.counters["graph_break"]]
