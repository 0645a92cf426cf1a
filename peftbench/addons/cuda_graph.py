"""A training step as one CUDA graph, so that the host launches it once instead of kernel by kernel."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import base_of


def is_known_to_record(model: Any, length: int) -> bool:
    """For a Llama-like model. Rotary embeddings that follow the length read it back from the GPU."""
    config = model.config.get_text_config()
    return (
        type(base_of(model)).__module__.startswith("transformers.")
        and config.rope_parameters.get("rope_type") in ("default", "linear", "llama3", "yarn")
        and length < (getattr(config, "sliding_window", None) or math.inf)
    )


class CaptureError(RuntimeError):
    """The step does something that a graph cannot hold."""


class Graphed:
    """Calls `step` as it is the first time, records it the second time, and replays it from then on.

    Every call does the work exactly once. `step` takes and returns tensors, in any nesting of lists and tuples. Their
    shapes must not change, and an optimizer in it must be `capturable`.
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()  # The default stream cannot be recorded, and autograd remembers streams.
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: Any = None
        self.outputs: Any = None
        # A replay allocates nothing, so torch's own peak misses the step's memory. Recording resets that peak.
        self.peak_before_bytes = 0
        self.peak_bytes = 0

    def __call__(self, inputs: Any) -> Any:
        if self.inputs is None:
            self.inputs = tree_map_only(Tensor, Tensor.clone, inputs)
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = self.step(self.inputs)
            torch.cuda.synchronize()
            return outputs
        for fixed, new in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            if fixed is not None:
                if fixed.shape != new.shape:
                    raise ValueError(f"The graph takes the shape {list(fixed.shape)}, and got {list(new.shape)}.")
                fixed.copy_(new, non_blocking=True)
        self.graph = self.graph or self.record()
        self.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, self.outputs)

    def record(self) -> torch.cuda.CUDAGraph:
        graph, self.peak_before_bytes = torch.cuda.CUDAGraph(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        try:
            with torch.cuda.graph(graph, stream=self.stream):
                self.outputs = self.step(self.inputs)
        except RuntimeError as error:
            raise CaptureError("The step cannot be recorded as a CUDA graph") from error
        self.peak_bytes = torch.cuda.max_memory_allocated()
        return graph
