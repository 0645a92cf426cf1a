"""Peak GPU memory at any depth, batch size and number of ranks, from a few traces of shallow models."""

import bisect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peftbench.core.derived import averages_after_backward, job_size, shard_count
from peftbench.core.errors import InputError, first_line
from peftbench.core.flags import Json, as_flags
from peftbench.core.model.config import Config, with_layers
from peftbench.core.model.structure import find_blocks, weight_groups
from peftbench.core.options import Options, altered
from peftbench.core.parallel.averaging import SLICE_BYTES
from peftbench.core.parallel.shards import kept_bytes, kept_whole, padded_bytes, tensor_bytes

from ..compat.fake_tensors import without_fake_tensor_logs
from .ledger import COMPONENTS, GATHERED, GRADIENTS, OPTIMIZER, WEIGHTS, Peaks
from .strategies import MOST_GPUS
from .tracing import TracedStep, trace_steps

CUBLAS_BYTES = 32 * 2**20  # Its workspace on an H100, once for the forward thread and once for the backward thread.


class Estimate:
    """Traces of one recipe and way of sharding, from which other batch sizes and numbers of ranks are derived.

    The peak of a whole step is not linear in anything, since it moves between the loss, the blocks and the update.
    That of each stretch is, so each is extrapolated alone.
    """

    def __init__(self, model: Any, config: Config, options: Options, every_layer: bool = False) -> None:
        self.config = config
        self.options = options
        self.groups = weight_groups(model)
        self.group_bytes = [tensor_bytes(group) for group in self.groups]
        self.layers = config.get_text_config().num_hidden_layers
        unlike_the_middle = max(options.prefetch, 1) + 1  # Blocks at either end, since some are gathered ahead.
        if options.activation_offload:  # A block's tensors stay while the next runs, and the first's input for good.
            unlike_the_middle = max(unlike_the_middle, 3)
        if options.checkpoint_blocks or options.keep_attention_blocks:  # No shallower model has both kinds of block.
            every_layer = True
        self.depths = [self.layers] if every_layer else depths_to_trace(model, unlike_the_middle)
        self.edge = self.layers if len(self.depths) == 1 else (self.depths[0] + 1) // 2
        self.traced: dict[int, Peaks] = {}  # By the rows of a micro-batch, at the model's real depth.
        self.counts: dict[int, np.ndarray] = {}  # The meter's, likewise.

    def add(self, *batches: int) -> None:
        """Trace these micro-batch sizes too."""
        new_sizes = sorted(set(batches) - set(self.traced))
        if not new_sizes:
            return
        by_depth = [self.trace_at(depth, new_sizes) for depth in self.depths]
        share = (self.layers - self.depths[0]) / max(1, self.depths[-1] - self.depths[0])
        for rows, shallow, deep in zip(new_sizes, by_depth[0], by_depth[-1], strict=True):
            self.traced[rows] = between(shallow.peaks, deep.peaks, share)
            self.counts[rows] = shallow.counts + share * (deep.counts - shallow.counts)

    def trace_at(self, depth: int, batches: list[int]) -> list[TracedStep]:
        try:
            with without_fake_tensor_logs(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about a run, and none is made.
                return trace_steps(with_layers(self.config, depth), self.options, batches, self.edge)
        except InputError:
            raise
        except Exception as error:  # A model's own code can fail on fake tensors in any way.
            raise InputError(
                f"Cannot trace {self.options.model} on fake tensors ({type(error).__name__}: {first_line(error)}). "
                "Code that reads tensor values, as some routers do, has none to read. Measure it on one GPU with "
                "--simulate-world-size instead."
            ) from error

    def at(self, rows: int) -> Peaks:
        """A size that was not traced is on the line through the two nearest that were."""
        if rows in self.traced:
            return self.traced[rows]
        low, high, share = self.neighbours(rows)
        return between(self.traced[low], self.traced[high], share)

    def counts_at(self, rows: float) -> np.ndarray:
        """The meter's counts for a micro-batch with as many tokens as that many full rows."""
        if rows in self.counts:
            return self.counts[int(rows)]
        low, high, share = self.neighbours(rows)
        return self.counts[low] + share * (self.counts[high] - self.counts[low])

    def neighbours(self, rows: float) -> tuple[int, int, float]:
        """The two nearest sizes that were traced, and how far `rows` is from the first to the second."""
        sizes = sorted(self.traced)
        above = min(max(bisect.bisect(sizes, rows), 1), len(sizes) - 1)
        low, high = sizes[above - 1 : above + 1]
        return low, high, (rows - low) / (high - low)

    def kept_by(self, job: Options) -> np.ndarray:
        """What --keep-gathered, which is not traced, adds to each component."""
        added = np.zeros(len(COMPONENTS))
        if job.keep_gathered and shard_count(job) > 1:
            added[WEIGHTS] = kept_bytes(self.groups, job)
            added[GATHERED] = -tensor_bytes(kept_whole(self.groups, job).intersection(self.groups[0]))
        return added

    def peak_of(self, job: Options) -> Callable[[int], dict[str, int]]:
        """For a job with the traced recipe, the function from a batch size to the components of its peak."""
        weights = list(itertools.chain(*self.groups))
        trainable = [weight for weight in weights if weight.requires_grad]
        scale = resharding_scale(weights, trainable, shard_count(self.options), shard_count(job))
        has_buckets = job.strategy == "ddp" and not (job.forward_only or averages_after_backward(job))
        bucket_bytes = tensor_bytes(trainable) if has_buckets else 0
        slice_bytes = averaged_slice_bytes(trainable, job)
        largest_gradient = max(weight.nbytes for weight in trainable)
        kept = self.kept_by(job)
        workspace_bytes = CUBLAS_BYTES if job.forward_only else 2 * CUBLAS_BYTES

        def peak(rows: int) -> dict[str, int]:
            stretches = {name: sizes * scale + kept for name, sizes in self.at(rows).items()}
            if bucket_bytes:  # DDP's C++ cannot run on fake tensors.
                for (phase, *_), sizes in stretches.items():
                    sizes[GRADIENTS] = bucket_bytes
                    if phase == "backward":  # A new gradient is on its way into its bucket.
                        sizes[GRADIENTS] += largest_gradient
            for (phase, *_), sizes in stretches.items():
                if phase == "update":  # Every gradient exists by then, and no activation.
                    sizes[GRADIENTS] += slice_bytes
            highest = max(stretches.values(), key=np.sum)
            components = {f"{name}_bytes": round(size) for name, size in zip(COMPONENTS, highest, strict=True)}
            return components | {"workspace_bytes": workspace_bytes}

        return peak


def averaged_slice_bytes(trainable: list[Tensor], job: Options) -> int:
    """The buffer in which DDP's ranks average their gradients under a CUDA graph."""
    if not averages_after_backward(job) or job.devices == 1:
        return 0
    return min(SLICE_BYTES, padded_bytes(trainable, 1, getattr(torch, job.reduce_dtype).itemsize))


def new_estimate(model: Any, config: Config, job: Options, more_rows: int = 2) -> Estimate:
    """With the job's own batch traced, and one that is larger by at least `more_rows`."""
    recipe, _ = traceable(job)
    ranks = job_size(job) if job.strategy == "fsdp2" and job_size(job) > 1 else None
    if ranks and not job.shard_size:  # A trace takes longer with each shard, and other numbers can be derived.
        ranks = min(ranks, MOST_GPUS)
    estimate = Estimate(model, config, altered(recipe, devices=1, simulate_world_size=ranks, keep_gathered=None))
    estimate.add(job.mbs, job.mbs + max(more_rows, 4096 // job.seq_length))
    return estimate


def traceable(job: Options) -> tuple[Options, list[str]]:
    """The nearest recipe that runs on fake tensors, and the flags that it lacks."""
    stand_ins: Json = {"jit_backend": "eager", "cuda_graphs": False}
    if job.kernels == "liger":
        stand_ins["kernels"] = "stock"
    if job.attn_implementation not in ("sdpa", "flex_attention", "eager"):
        stand_ins["attn_implementation"] = "sdpa"
    lacking = []
    for name, stand_in in stand_ins.items():
        given = getattr(job, name)
        if given != stand_in:
            lacking.append(" ".join(as_flags({name: given})))
    return altered(job, **stand_ins), lacking


def depths_to_trace(model: Any, edge: int) -> list[int]:
    """Two depths that have the model's first and last blocks and its pattern of blocks, or else its own depth."""
    text_config = model.config.get_text_config()
    depth = text_config.num_hidden_layers
    blocks = find_blocks(model)
    layer_types = getattr(text_config, "layer_types", None) or [None] * len(blocks)
    shapes = [[weight.shape for weight in block.parameters()] for block in blocks]
    kinds = list(zip(layer_types, shapes, strict=False))
    if not len(kinds) == len(blocks) == depth:
        return [depth]
    period = next(period for period in range(1, depth + 1) if kinds[period:] == kinds[:-period])
    least = 2 * (edge + period - 1) - 1
    shallow = least + (depth - least) % period  # It ends where the real model does in the pattern.
    deep = shallow + period
    return [shallow, deep] if shallow + deep < depth else [depth]


def between(one: Peaks, other: Peaks, share: float) -> Peaks:
    """The straight line through two traces, at 0 for the first and 1 for the second."""
    return {name: one[name] + share * (other[name] - one[name]) for name in one if name in other}


def resharding_scale(weights: list[Tensor], trainable: list[Tensor], traced_shards: int, shards: int) -> np.ndarray:
    """By how much each component grows, from the traced number of shards to another."""
    scale = np.ones(len(COMPONENTS))
    for component, tensors in {WEIGHTS: weights, GRADIENTS: trainable, OPTIMIZER: trainable}.items():
        padding = padded_bytes(tensors, shards) / padded_bytes(tensors, traced_shards)
        scale[component] = padding * traced_shards / shards
    scale[GATHERED] = scale[WEIGHTS] * shards / traced_shards
    return scale
