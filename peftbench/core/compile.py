"""Compilation by inductor or Thunder, with an account of what really ran; and gradient checkpointing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from .addon_loader import load_addon
from .compat.dynamo import (
    compile_with_inductor,
    declined_graph_error,
    dynamo_graph_count,
    fresh_dynamo,
    graph_break_reasons,
    inductor_cache_hits,
)
from .compat.linear_attention import keep_delta_rule_from_exporting
from .compat.peft import make_parameter_adapters_traceable
from .compat.pytorch import without_tf32
from .compat.thunder import (
    THUNDER_EXECUTOR_PACKAGES,
    import_thunder,
    keep_attention_in_thunder,
    make_updates_out_of_place,
    mend_thunder_cudnn,
    split_reason_text,
    teach_thunder_varlen,
    thunder_backend,
    thunder_cache,
    thunder_executors_of,
    thunder_jit,
    without_fused_pads,
)
from .compat.transformers import (
    can_compile_float32_experts,
    keep_attention_maskless,
    skip_hub_kernel_routing,
    takes_experts_functions,
)
from .data.load import BUCKETS
from .derived import checkpointed_count, keeping_attention, uses_varlen
from .errors import InputError, first_line
from .flags import Json
from .model.experts import routed_experts
from .model.storage import storage_for
from .model.structure import base_of, delta_rule_layers, find_blocks, unwrapped
from .options import Options
from .result import CompileSection
from .text import those_that_apply

GRAPHS_PER_SHAPE = 8  # dynamo's own limit, here granted for each length.


def thunder_settings(options: Options) -> Json:
    """The arguments of Thunder's entry points. Raises InputError for an executor that is not there."""
    thunder = import_thunder()
    known = {str(executor.name): executor for executor in thunder.get_all_executors()}
    names = options.thunder_executors or []
    for name in names:
        if name in THUNDER_EXECUTOR_PACKAGES and (name not in known or options.device != "cuda"):
            raise InputError(
                f"Thunder's {name} executor needs a GPU and the package {THUNDER_EXECUTOR_PACKAGES[name]}."
            )
        if name not in known:
            raise InputError(f"Thunder has no executor {name}. Here it has {', '.join(sorted(known))}.")
    settings: Json = {"executors": [known[name] for name in names]}
    if "cudnn" in names:
        mend_thunder_cudnn()
    if "transformer_engine" in names:
        settings["transforms"] = [thunder.executors.transformer_engineex.TransformerEngineTransform()]
    storage = storage_for(options)
    if storage:
        storage.teach_thunder()
    if uses_varlen(options):
        teach_thunder_varlen()
    if storage or uses_varlen(options):
        settings["executors"].insert(0, thunder.extend.get_executor("custom_op"))
    return settings


def require_traceable(model: Any, options: Options) -> None:
    """Refuse the stock layers on which the backend is known to fail."""
    if options.jit_backend == "eager" or options.kernels != "stock":
        return
    experts = [module for module in routed_experts(model).values() if takes_experts_functions(unwrapped(module))]
    if options.jit_backend == "thunder+jit":  # It must trace a whole block, and can leave no part to inductor.
        untraceable = {"the grouped matmuls of fused experts": experts, "linear attention": delta_rule_layers(model)}
        for part in those_that_apply(untraceable):
            raise InputError(f"--jit-backend thunder+jit cannot trace {part}. Use --jit-backend thunder or inductor.")
    trains_in_float32 = experts and options.dtype == "float32" and not options.forward_only
    if trains_in_float32 and not can_compile_float32_experts():
        is_adapted = any(module is not unwrapped(module) for module in experts)
        if is_adapted or options.jit_backend == "thunder":
            raise InputError(
                f"--jit-backend {options.jit_backend} cannot trace the backward pass of float32 experts in this "
                "version of transformers. Use --dtype bfloat16, or install transformers 5.27."
            )


@contextlib.contextmanager
def compiler_settings(options: Options) -> Iterator[None]:
    """The process-wide settings that a backend needs, for as long as its model is in use."""
    compiled = options.jit_backend != "eager"
    thunder = "thunder" in options.jit_backend
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_tf32())
        if options.sdpa_backend != "auto":
            name = "MATH" if options.sdpa_backend == "math" else f"{options.sdpa_backend.upper()}_ATTENTION"
            stack.enter_context(sdpa_kernel(getattr(SDPBackend, name)))
        if options.no_hopper_matmuls:
            stack.enter_context(load_addon("fused.hopper", "--no-hopper-matmuls").turned_off())
        if compiled:
            shapes = BUCKETS if options.var_seq_length else 1
            stack.enter_context(fresh_dynamo(GRAPHS_PER_SHAPE * shapes, for_thunder=thunder))
            keep_delta_rule_from_exporting(stack)
        if (compiled or options.cuda_graphs) and not options.packing:
            keep_attention_maskless(stack)
        if thunder:
            keep_attention_in_thunder(stack)
        yield


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_checkpointed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


class Compiler:
    """Compiles functions with one backend, and keeps account of what really ran."""

    def __init__(self, options: Options) -> None:
        self.backend = options.jit_backend
        self.settings = thunder_settings(options) if "thunder" in self.backend else {}
        self.active = False  # Until `compile_ahead`, compiled functions run in eager.
        self.dynamo_graphs = 0
        self.declined: list[str] = []  # Why the backend left a graph, and with it a whole frame, to eager.
        self.jitted: list[Any] = []  # Every function that went through thunder.jit.
        self.fallbacks: list[str] = []
        self.takes_graphs: Callable[..., Any] | None = None  # A dynamo backend that stands in for ours.

    def compile(self, function: Callable[..., Any], through: Callable[..., Any] = call) -> Callable[..., Any]:
        """Returns a compiled `through(function, ...)`. Under dynamo, like blocks share their graphs."""
        plain = functools.partial(through, function)
        if self.backend == "thunder+jit":
            compiled = thunder_jit(lambda *args, **kwargs: function(*args, **kwargs), self.settings)
            self.jitted.append(compiled)
        else:
            compiled = functools.partial(torch.compile(through, backend=self.compile_graph, dynamic=False), function)
        return lambda *args, **kwargs: (compiled if self.active else plain)(*args, **kwargs)

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """The backend that dynamo calls. A graph counts once it is compiled, since a backend may leave it to eager."""
        try:
            compiled = self.run_backend(graph, inputs)
        except declined_graph_error() as error:
            self.declined.append(first_line(error))
            raise
        self.dynamo_graphs += 1
        return compiled

    def run_backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if self.takes_graphs:
            return self.takes_graphs(graph, inputs)
        if self.backend == "inductor":
            return compile_with_inductor(graph, inputs)
        make_updates_out_of_place(graph)
        backend = thunder_backend(self.settings)
        # Thunder's splitter computes with the real inputs; a checkpoint around the block must not record that.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            compiled = backend(graph, inputs)
        split = backend.subgraph_infos[0]
        self.jitted += split.thunder_compiled_fns
        self.fallbacks += [f"to inductor: {split_reason_text(reason)}" for reason in split.split_reasons]
        return compiled

    def thunder_entries(self) -> list[Any]:
        return [entry for function in self.jitted for entry in thunder_cache(function)]

    def graphs_compiled(self) -> int:
        """By the chosen backend itself."""
        return len(self.thunder_entries()) if "thunder" in self.backend else self.dynamo_graphs

    def compilations(self) -> int:
        """A count that grows with every compilation, also one inside a Thunder executor."""
        return dynamo_graph_count() + len(self.thunder_entries())

    def describe(self) -> CompileSection:
        if self.backend == "eager":
            return {"graphs": 0, "cache_hits": 0, "executors": ["eager"], "fallbacks": []}
        entries = self.thunder_entries()
        executors = {name for entry in entries for name in thunder_executors_of(entry)}
        by_inductor = self.backend == "inductor" and self.dynamo_graphs
        if by_inductor or any(text.startswith("to inductor") for text in self.fallbacks):
            executors.add("inductor")
        declined = [f"to eager: {reason}" for reason in self.declined]
        breaks = [f"graph break: {reason}" for reason in graph_break_reasons()]
        return {
            "graphs": len(entries) if self.backend == "thunder+jit" else self.dynamo_graphs,
            "cache_hits": inductor_cache_hits(),
            "executors": sorted(executors),
            "fallbacks": list(dict.fromkeys(self.fallbacks + declined + breaks)),
        }


def wrap_block(forward: Callable[..., Any], compiler: Compiler | None, checkpointed: bool) -> Callable[..., Any]:
    if compiler and compiler.backend == "inductor":
        # Inside the graph, inductor leaves out of the recomputation what the backward pass does not need.
        return compiler.compile(forward, call_checkpointed if checkpointed else call)
    if compiler:
        forward = compiler.compile(forward)
    return functools.partial(call_checkpointed, forward) if checkpointed else forward


def checkpoint_and_compile(model: Any, compiler: Compiler, options: Options) -> None:
    """Both replace `forward` on the instance: parameters keep their names, and FSDP2's hooks stay outside the graph."""
    scope = None if options.jit_backend == "eager" else options.compile_scope
    if scope:
        skip_hub_kernel_routing(model)
        make_parameter_adapters_traceable(model)
    if compiler.settings and delta_rule_layers(model):
        compiler.settings["executors"] = list(map(without_fused_pads, compiler.settings["executors"]))
    if scope == "model" and options.jit_backend == "thunder+jit":
        scope = "block"
        compiler.fallbacks.append("to one graph a block: thunder.jit cannot trace a whole transformers model")
    blocks = find_blocks(model)
    recomputed = blocks[: checkpointed_count(options, len(blocks))]
    keeping = keeping_attention(recomputed, options) if options.keep_attention else []
    for block in blocks:  # The last ones keep their activations, which the backward pass frees first.
        block.forward = wrap_block(block.forward, compiler if scope == "block" else None, block in recomputed)
        if block in keeping:
            contexts = load_addon("keep_attention", "--keep-attention").contexts
            block.forward = functools.partial(block.forward, context_fn=contexts)
    if scope == "model":
        base = base_of(model)
        base.forward = compiler.compile(base.forward)
