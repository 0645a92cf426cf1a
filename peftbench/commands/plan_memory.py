"""Peak GPU memory of a step, from a trace of the script's own functions on fake tensors."""

import bisect
import contextlib
import functools
import itertools
import logging
import math
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from peftbench.addons import dry_run
from peftbench.core.compat.transformers import keep_attention_maskless
from peftbench.core.data.batches import Batch
from peftbench.core.derived import shard_count
from peftbench.core.errors import InputError, first_line
from peftbench.core.model.build import apply_kernels, build_meta_model
from peftbench.core.model.config import Config, with_layers
from peftbench.core.model.structure import find_blocks, weight_groups
from peftbench.core.options import Options, altered
from peftbench.core.parallel.sharding import FakeCollectives
from peftbench.core.parallel.shards import padded_bytes, tensor_bytes
from peftbench.core.parallel.world import World, join_world
from peftbench.core.steps import new_optimizer, update
from peftbench.core.trainer import Trainer, assemble

COMPONENTS = ("weights", "gradients", "optimizer", "gathered", "activations", "logits")
WEIGHTS, GRADIENTS, OPTIMIZER, GATHERED, ACTIVATIONS, LOGITS = range(len(COMPONENTS))
ALIGNMENT = 512  # Of CUDA's caching allocator.
CUBLAS_BYTES = 32 * 2**20  # Its workspace on an H100, once for the forward thread and once for the backward thread.
Peaks = dict[Any, Any]  # For each stretch of a step, the bytes of each component at its highest point.


class Ledger(TorchDispatchMode):
    """Logs every allocation and release. Which component a storage belongs to may be learnt later."""

    def __init__(self, vocabulary: int | None) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.live: dict[int, list[int]] = {}  # By a storage's id: its number and its size.
        self.components: list[int | None] = []  # By number. None is host memory.
        self.changes: list[tuple[int, int]] = []
        self.stretches: list[tuple[int, list[Any]]] = []  # Where in `changes` each begins, and its names.
        self.seen: Counter[Any] = Counter()

    def note(self, storage: Any, component: int | None) -> int:
        if id(storage) not in self.live:
            self.live[id(storage)] = [len(self.components), 0]
            self.components.append(component)
            weakref.finalize(storage, self.release, id(storage))
        number, before = self.live[id(storage)]
        if (size := ALIGNMENT * math.ceil(storage.nbytes() / ALIGNMENT)) != before:
            self.live[id(storage)][1] = size
            self.changes.append((number, size - before))
        return number

    def release(self, key: int) -> None:
        number, size = self.live.pop(key)
        self.changes.append((number, -size))

    def assign(self, tensors: Iterable[Tensor], component: int | None) -> None:
        for tensor in tensors:
            storage = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
            self.components[self.note(storage, component)] = component

    def begin(self, *names: Any) -> None:
        """Start a stretch. Its names are made unique by the number of times that they came before."""
        self.seen.update(names)
        self.stretches.append((len(self.changes), [(*name, self.seen[name]) for name in names]))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It calls again with the shards.
        output = function(*args, **kwargs or {})
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor):
                self.note(tensor.untyped_storage(), LOGITS if tensor.shape[-1:] == (self.vocabulary,) else ACTIVATIONS)
        return output

    def take_peaks(self) -> Peaks:
        table = np.zeros((len(self.changes), len(COMPONENTS)), dtype=np.int64)
        for row, (number, change) in enumerate(self.changes):
            if (component := self.components[number]) is not None:
                table[row, component] = change
        held, found = table.cumsum(0), Peaks()
        for (start, names), (end, _) in itertools.pairwise([*self.stretches, (len(held), [])]):
            rows = held[start - 1 : end]
            found |= dict.fromkeys(names, rows[rows.sum(1).argmax()])
        self.stretches.clear()
        self.seen.clear()
        return found

    @contextlib.contextmanager
    def watching_fsdp(self) -> Iterator[None]:
        """FSDP2 makes its buffers through `allocate`, and fills and frees gathered weights by resizing storages."""
        stock_resize, stock_allocate = torch.UntypedStorage.resize_, FakeCollectives.allocate

        def resize(storage: Any, size: int) -> None:
            stock_resize(storage, size)
            self.components[self.note(storage, GATHERED)] = GATHERED

        def allocate(*args: Any, **how: Any) -> Tensor:
            self.assign([buffer := stock_allocate(*args, **how)], GATHERED)
            return buffer

        def communicate(_: Any, output_tensor: Tensor, input_tensor: Tensor, **__: Any) -> None:
            self.assign([output_tensor] * (len(output_tensor) < len(input_tensor)), GRADIENTS)

        with (
            patch.object(torch.UntypedStorage, "resize_", resize),
            patch.multiple(FakeCollectives, allocate=allocate, __call__=communicate),
        ):
            yield


@contextlib.contextmanager
def as_on_a_gpu(options: Options) -> Iterator[None]:
    """The fake tensors are CPU tensors. Where a CPU would keep other tensors than a GPU does, take the GPU's way."""
    stock_attention: Any = F.scaled_dot_product_attention

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p else x  # Its mask is one byte an element.

    def attention(query: Tensor, *args: Any, **how: Any) -> Tensor:
        if options.sdpa_backend == "math" or (query.dtype == torch.float32 and how.get("enable_gqa")):
            with sdpa_kernel(SDPBackend.MATH):
                return stock_attention(query, *args, **how)
        return stock_attention(query, *args, **how | {"dropout_p": 0.0})  # A GPU's kernels drop out with no mask.

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attention))
        keep_attention_maskless(stack)
        if options.kernels == "fused" or options.fp8:  # torch allocates for these kernels, so they need not run.
            stack.enter_context(
                patch("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None)
            )
            stack.enter_context(dry_run(flash_attention=options.sdpa_backend in ("auto", "flash")))
        yield


def make_fake(model: nn.Module) -> None:
    """Replace each meta tensor by an empty one of the present mode, keeping ties."""
    made: dict[Tensor, Any] = {}
    for module in model.modules():
        for slots in (module._parameters, module._buffers):
            for name, old in slots.items():
                if old is not None and old not in made:
                    new = torch.empty(old.shape, dtype=old.dtype)
                    made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                slots[name] = made.get(old)  # type: ignore[arg-type]


def cut_at_blocks(trainer: Trainer, ledger: Ledger, edge: int) -> None:
    """Name the stretches of a step so that they match in a model of any depth: blocks count from either end."""
    blocks = find_blocks(trainer.model)

    def begin(direction: str, index: int, *_: Any) -> None:
        ledger.begin(*((direction, place) for place in (index, index - len(blocks)) if -edge <= place < edge))

    def after(index: int, _block: nn.Module, _inputs: Any, output: Any) -> None:
        if index == len(blocks) - 1:
            ledger.begin(("loss", 0))
        if (hidden := output[0] if isinstance(output, tuple) else output).requires_grad:
            hidden.register_hook(functools.partial(begin, "backward", index))

    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(functools.partial(begin, "forward", index), prepend=True)
        block.register_forward_hook(functools.partial(after, index), prepend=True)


def trace(config: Config, options: Options, batches: list[int], edge: int) -> list[Peaks]:
    """A step at each of these micro-batch sizes. A job of several ranks is simulated."""
    o = altered(options, device="cpu", grad_acc_steps=min(2, options.grad_acc_steps), cuda_graphs=False)
    model, text, found = build_meta_model(config, o), config.get_text_config(), []
    ledger, is_host = (
        Ledger(None if text.vocab_size in (text.hidden_size, o.seq_length) else text.vocab_size),
        o.cpu_offload,
    )
    changes = apply_kernels(model, o)
    with contextlib.ExitStack() as stack:
        world = World(0, 1, torch.device("cpu"))
        if o.strategy == "fsdp2":
            world = join_world(o)
            stack.callback(dist.destroy_process_group)
            world.mesh(shard_count(o))  # It needs real tensors.
            stack.enter_context(patch.object(dist, "all_reduce", lambda *_, **__: None))  # torch 2.10 cannot fake it.
        stack.enter_context(as_on_a_gpu(o))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        make_fake(model)
        trainer = assemble(model, changes, o, world)
        trainable, optimizer = list(trainer.trainable().values()), new_optimizer(trainer, o)

        def note_update() -> None:
            ledger.assign(
                (weight.grad for weight in trainable if weight.grad is not None), None if is_host else GRADIENTS
            )
            ledger.begin(("update", 0))

        if optimizer is not None:
            for check in (name for name in dir(optimizer) if name.endswith("_graph_capture_health_check")):
                setattr(optimizer, check, lambda: None)  # From torch 2.13 it can open a CUDA context.
            for weight in trainable:  # A first update makes the optimizer's state.
                weight.grad = torch.zeros_like(weight)
            optimizer.step()
            optimizer.zero_grad()
            states = [value for state in optimizer.state.values() for value in state.values()]
            ledger.assign(states, None if is_host else OPTIMIZER)
            # Later ones allocate nothing, but torch 2.11 infers their shapes on whole fake tensors, which would count.
            optimizer.step = note_update
        ledger.assign(model.parameters(), None if is_host else WEIGHTS)
        ledger.assign(model.buffers(), WEIGHTS)
        cut_at_blocks(trainer, ledger, edge)
        stack.enter_context(ledger.watching_fsdp())
        stack.enter_context(ledger)
        for rows in [1] * o.no_reshard_after_forward + batches:  # What stays gathered is gathered in a step before.
            ledger.begin(("start", 0))
            ids = torch.zeros(rows, o.seq_length, dtype=torch.long)
            mask = ids.clone() if getattr(text, "output_router_logits", False) else None
            update(trainer, optimizer, o, [Batch(ids, ids.clone(), mask, [], 1.0)] * o.grad_acc_steps, True)
            if o.strategy == "fsdp2":  # Weights that stay gathered were never resized.
                ledger.assign((weight for weight in model.parameters() if not isinstance(weight, DTensor)), GATHERED)
            found.append(ledger.take_peaks())
    return found[-len(batches) :]


def depths_to_trace(model: Any, edge: int) -> list[int]:
    """Two depths that have the model's first and last blocks and its pattern of blocks, or else its own depth."""
    text, blocks = model.config.get_text_config(), find_blocks(model)
    types = getattr(text, "layer_types", None) or [None] * len(blocks)
    kinds = [
        (kind, [weight.shape for weight in block.parameters()]) for kind, block in zip(types, blocks, strict=False)
    ]
    depth = text.num_hidden_layers
    if len(kinds) == len(blocks) == depth:
        period = next(period for period in range(1, depth + 1) if kinds[period:] == kinds[:-period])
        least = 2 * (edge + period - 1) - 1
        first = least + (depth - least) % period
        if 2 * first + period < depth:
            return [first, first + period]
    return [depth]


def between(one: Peaks, other: Peaks, share: float) -> Peaks:
    """The straight line through two traces, at 0 for the first and 1 for the second."""
    return {name: one[name] + share * (other[name] - one[name]) for name in one if name in other}


class Estimate:
    """Traces of one recipe and way of sharding, from which other batch sizes and numbers of ranks are derived.

    The peak of a whole step is not linear in anything, since it moves between the loss, the blocks and the update.
    That of each stretch is, so each is extrapolated alone.
    """

    def __init__(self, model: Any, config: Config, options: Options, every_layer: bool = False) -> None:
        self.config, self.options, self.groups = config, options, weight_groups(model)
        self.edge, self.layers = max(options.prefetch, 1) + 1, config.get_text_config().num_hidden_layers
        self.depths = [self.layers] if every_layer else depths_to_trace(model, self.edge)
        self.edge = self.layers if len(self.depths) == 1 else (self.depths[0] + 1) // 2
        self.traced: dict[int, Peaks] = {}

    def add(self, *batches: int) -> None:
        if not (new := sorted(set(batches) - set(self.traced))):
            return
        logger = logging.getLogger("torch._subclasses.fake_tensor")  # It logs each error that it also raises.
        try:
            with patch.object(logger, "disabled", True), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about a run, and none is made.
                found = [trace(with_layers(self.config, depth), self.options, new, self.edge) for depth in self.depths]
        except InputError:
            raise
        except Exception as error:  # A model's own code can fail on fake tensors in any way.
            raise InputError(
                f"Cannot trace {self.options.model} on fake tensors ({type(error).__name__}: {first_line(error)}). "
                "Code that reads tensor values, as some routers do, has none to read. Measure it on one GPU with "
                "--simulate-world-size instead."
            ) from error
        share = (self.layers - self.depths[0]) / max(1, self.depths[-1] - self.depths[0])
        for rows, shallow, deep in zip(new, found[0], found[-1], strict=True):
            self.traced[rows] = between(shallow, deep, share)

    def at(self, rows: int) -> Peaks:
        if rows in self.traced:
            return self.traced[rows]
        sizes = sorted(self.traced)
        index = min(max(bisect.bisect(sizes, rows), 1), len(sizes) - 1)
        low, high = sizes[index - 1], sizes[index]
        return between(self.traced[low], self.traced[high], (rows - low) / (high - low))

    def peak_of(self, job: Options) -> Callable[[int], dict[str, int]]:
        """For a job with the traced recipe, the function from a batch size to the components of its peak."""
        weights = list(itertools.chain(*self.groups))
        trainable = [weight for weight in weights if weight.requires_grad]
        shards, traced_shards = shard_count(job), shard_count(self.options)
        scale = np.ones(len(COMPONENTS))
        for component, tensors in {WEIGHTS: weights, GRADIENTS: trainable, OPTIMIZER: trainable}.items():
            padding = padded_bytes(tensors, shards) / padded_bytes(tensors, traced_shards)
            scale[component] = padding * traced_shards / shards
        scale[GATHERED] = scale[WEIGHTS] * shards / traced_shards
        buckets = tensor_bytes(trainable) if job.strategy == "ddp" and not job.forward_only else 0
        in_flight = max(weight.nbytes for weight in trainable)  # A new gradient, on its way into its bucket.

        def peak(rows: int) -> dict[str, int]:
            stretches = {name: parts * scale for name, parts in self.at(rows).items()}
            for name, parts in stretches.items() if buckets else ():  # DDP's C++ cannot run on fake tensors.
                parts[GRADIENTS] = buckets + in_flight * (name[0] == "backward")
            highest = max(stretches.values(), key=np.sum)
            found = {f"{name}_bytes": round(size) for name, size in zip(COMPONENTS, highest, strict=True)}
            return found | {"workspace_bytes": CUBLAS_BYTES * (1 if job.forward_only else 2)}

        return peak
