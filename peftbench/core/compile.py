"""Compile."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from .addon_loader import load_addon
from .data.packed_attention import varlen, varlen_backward
from .errors import InputError, first_line
from .model.build import import_bitsandbytes_offline
from .model.structure import base_of, find_blocks
from .options import THUNDER_EXECUTOR_PACKAGES, Json, Options, uses_varlen


@functools.cache
def teach_thunder_varlen() -> None:
    """Thunder's own rule for a custom op's gradient would lose the arguments that are numbers."""
    thunder, register = import_thunder(), importlib.import_module("thunder.torch.custom_op")._register_custom_op
    forward, backward, rules = register(varlen), register(varlen_backward), thunder.core.transforms

    def keep(*inputs: Any) -> Any:
        return rules.VJPDual(output := forward(*inputs), (*inputs[:3], *output, *inputs[3:]))

    rules.register_augmented_forward(forward.id)(keep)
    rules.register_backward(forward.id)(lambda *kept: (*backward(kept[-2], *kept[:-2]), None))


BUCKETS = 4  # With --var-seq-length, a compiled backend sees at most this many lengths.

GRAPHS_PER_SHAPE = 8  # dynamo's own limit, here granted for each length.


def import_thunder() -> Any:
    """Import Thunder, with stand-ins for what lightning-thunder 0.2.7 looks up and newer torch lacks."""
    try:
        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of each optional executor that is absent.
            for name in ("align_as", "align_to", "has_names", "refine_names", "rename"):
                if not hasattr(Tensor, name):  # torch 2.13 dropped named tensors.
                    stand_in = functools.partial(NotImplementedError, name)
                    stand_in.__dict__.update(__name__=name, __qualname__=f"Tensor.{name}", __module__="torch")
                    stack.enter_context(patch.object(Tensor, name, stand_in, create=True))
            apply = torch.autograd.Function.apply
            if not hasattr(apply, "__func__"):  # torch 2.14 has it in C++.
                stack.enter_context(patch.object(torch.autograd.Function, "apply", classmethod(lambda *_: None)))
            importlib.import_module("thunder.dynamo")
            return importlib.import_module("thunder")
    except Exception as error:  # A torch that Thunder does not know can break its import in any way.
        raise InputError(
            f"Thunder does not load on torch {torch.__version__} ({first_line(error)}). Run: pip install "
            "'torch>=2.10,<2.15' lightning-thunder==0.2.7.dev20260201 looseversion. Or use --jit-backend inductor."
        ) from error


@functools.cache
def mend_thunder_cudnn() -> None:
    """lightning-thunder 0.2.7 tells cuDNN that attention's output gradient is contiguous. Ours is transposed."""
    sdpa = importlib.import_module("thunder.executors.cudnn_sdpa")
    if not hasattr(sdpa.cudnn.pygraph, "scaled_dot_product_flash_attention"):
        raise InputError(
            f"Thunder's cudnn executor calls a method that nvidia-cudnn-frontend {sdpa.cudnn.__version__} lacks. "
            f"Run: pip install '{THUNDER_EXECUTOR_PACKAGES['cudnn']}'"
        )

    def backward(gradient: Tensor, *args: Any, **kwargs: Any) -> Any:
        return sdpa._cudnn_sdpa_bwd_impl(gradient.contiguous(), *args, **kwargs)

    operator = sdpa.cudnn_ex.register_operator("cudnn_sdpa_bwd", meta=sdpa._cudnn_sdpa_bwd_meta, fn=backward)
    vars(sdpa)["cudnn_sdpa_bwd"] = operator


def thunder_settings(options: Options) -> Json:
    thunder = import_thunder()
    known = {str(executor.name): executor for executor in thunder.get_all_executors()}
    for name in options.thunder_executors:
        if name in THUNDER_EXECUTOR_PACKAGES and (name not in known or options.device != "cuda"):
            raise InputError(
                f"Thunder's {name} executor needs a GPU and the package {THUNDER_EXECUTOR_PACKAGES[name]}."
            )
        if name not in known:
            raise InputError(f"Thunder has no executor {name}. Here it has {', '.join(sorted(known))}.")
    settings: Json = {"executors": [known[name] for name in options.thunder_executors]}
    if "cudnn" in options.thunder_executors:
        mend_thunder_cudnn()
    if uses_varlen(options):
        teach_thunder_varlen()
    if options.method == "qlora":
        import_bitsandbytes_offline()
        load_addon("quantise", "--method qlora").teach_thunder()
    if uses_varlen(options) or options.method == "qlora":
        settings["executors"].insert(0, thunder.extend.get_executor("custom_op"))
    if "transformer_engine" in options.thunder_executors:
        settings["transforms"] = [thunder.executors.transformer_engineex.TransformerEngineTransform()]
    return settings


@contextlib.contextmanager
def compiler_settings(options: Options) -> Iterator[None]:
    """The process-wide settings that a backend needs, for as long as its model is in use."""
    with contextlib.ExitStack() as stack:
        if options.sdpa_backend != "auto":
            name = options.sdpa_backend.upper()
            stack.enter_context(sdpa_kernel(getattr(SDPBackend, name if name == "MATH" else f"{name}_ATTENTION")))
        if options.jit_backend != "eager":
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            dynamo = {
                "recompile_limit": GRAPHS_PER_SHAPE * (BUCKETS if options.var_seq_length else 1),
                "fail_on_recompile_limit_hit": True,  # Otherwise the remaining blocks run in eager.
                "suppress_errors": False,
                "optimize_ddp": False,  # It would cut graphs at DDP's buckets.
                "use_lazy_graph_module": "thunder" not in options.jit_backend,  # Thunder trips on them from torch 2.13.
            }
            stack.enter_context(torch._dynamo.config.patch(dynamo))
        if (options.jit_backend != "eager" or options.cuda_graphs) and not options.packing:
            keep_attention_maskless(stack)
        if "thunder" in options.jit_backend:
            keep_attention_in_thunder(stack)
        yield


def keep_attention_maskless(stack: contextlib.ExitStack) -> None:
    """When traced or recorded, transformers 5.17 to 5.27 assume packed rows and build a dense mask.

    That turns flash attention off. Each of our rows is one document, so eager's answers are known beforehand.
    """
    masks = importlib.import_module("transformers.masking_utils")
    stack.enter_context(patch.object(masks, "find_packed_sequence_indices", lambda position_ids: None))
    stack.enter_context(patch.object(masks, "is_torchdynamo_exporting", lambda: False, create=True))
    is_tracing = masks.is_tracing
    stack.enter_context(patch.object(masks, "is_tracing", lambda mask=None: mask is not None and is_tracing(mask)))


def keep_attention_in_thunder(stack: contextlib.ExitStack) -> None:
    """The SDPA of lightning-thunder 0.2.7 takes no `enable_gqa`, so have transformers repeat the KV heads.

    Its splitter tries each operation on the default executors, not on ours. If cuDNN's is installed and fails there,
    attention goes to inductor.
    """
    stack.enter_context(patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False))
    extend = import_thunder().extend
    others = [executor for executor in extend.get_default_executors() if executor.name != "cudnn"]
    stack.enter_context(patch.object(extend, "_default_executors", others))


def skip_hub_kernel_routing(model: nn.Module) -> None:
    """kernels 0.19 sets a global in each attention call, which neither thunder.jit nor a compiled checkpoint can trace.

    The global routes calls to hub kernels, so a module that has none can do without it.
    """
    for module in model.modules():
        slots, forward = vars(module).get("_kernel_funcs", {}), type(module).forward
        routed = slots and "_ACTIVE_KERNEL_FUNCS" in forward.__code__.co_names
        if routed and not any("forward" in vars(owner) for owner in (module, *slots.values())):
            module.forward = forward.__wrapped__.__get__(module)  # type: ignore[attr-defined]


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_checkpointed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


def thunder_backend(settings: Json) -> Any:
    """A dynamo backend with its own copies of the settings' lists."""
    return import_thunder().dynamo.ThunderCompiler(**{key: list(value) for key, value in settings.items()})


def split_reason_text(reason: Any) -> str:
    """Why Thunder's splitter gave an operation to inductor."""
    text = re.sub(r" at 0x\w+|, see exception field", "", reason.info)
    return f"{text} ({str(reason.exception).strip().splitlines()[0]})" if reason.exception else text


class Compiler:
    """Compiles functions with one backend, and keeps account of what really ran."""

    def __init__(self, options: Options) -> None:
        self.backend = options.jit_backend
        self.settings = thunder_settings(options) if "thunder" in self.backend else {}
        self.active = False  # Until `compile_ahead`, compiled functions run in eager.
        self.dynamo_graphs = 0
        self.jitted: list[Any] = []  # Every function that went through thunder.jit.
        self.fallbacks: list[str] = []
        self.takes_graphs: Callable[..., Any] | None = None  # A dynamo backend that stands in for ours.

    def compile(self, function: Callable[..., Any], through: Callable[..., Any] = call) -> Callable[..., Any]:
        """Returns a compiled `through(function, ...)`. Under dynamo, like blocks share their graphs."""
        plain = functools.partial(through, function)
        if self.backend == "thunder+jit":
            compiled = import_thunder().jit(lambda *args, **kwargs: function(*args, **kwargs), **self.settings)
            self.jitted.append(compiled)
        else:
            compiled = functools.partial(torch.compile(through, backend=self.compile_graph, dynamic=False), function)
        return lambda *args, **kwargs: (compiled if self.active else plain)(*args, **kwargs)

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self.dynamo_graphs += 1
        if self.takes_graphs:
            return self.takes_graphs(graph, inputs)
        if self.backend == "inductor":
            return torch._dynamo.lookup_backend("inductor")(graph, inputs)
        backend = thunder_backend(self.settings)
        # Thunder's splitter computes with the real inputs; a checkpoint around the block must not record that.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            compiled = backend(graph, inputs)
        self.jitted += backend.subgraph_infos[0].thunder_compiled_fns
        self.fallbacks += [f"to inductor: {split_reason_text(r)}" for r in backend.subgraph_infos[0].split_reasons]
        return compiled

    def thunder_entries(self) -> list[Any]:
        return [entry for function in self.jitted for entry in function._lc_cs.interpreter_cache]

    def compilations(self) -> int:
        """A count that grows with every compilation, also one inside a Thunder executor."""
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] + len(self.thunder_entries())

    def describe(self) -> Json:
        if self.backend == "eager":
            return {"graphs": 0, "cache_hits": 0, "executors": ["eager"], "fallbacks": []}
        counters, entries = torch._dynamo.utils.counters, self.thunder_entries()
        traces = [t[-1] for entry in entries for t in (entry.computation_traces, entry.backward_traces) if t]
        ran = {str(line.sym.executor.name) for trace in traces for line in trace.bound_symbols if line.sym.executor}
        if self.backend == "inductor" or any(text.startswith("to inductor") for text in self.fallbacks):
            ran.add("inductor")
        breaks = [f"graph break: {text.strip().splitlines()[0]}" for text in counters["graph_break"]]
        return {
            "graphs": len(entries) if self.backend == "thunder+jit" else self.dynamo_graphs,
            "cache_hits": counters["inductor"]["fxgraph_cache_hit"],
            "executors": sorted(ran - {"python"}),
            "fallbacks": list(dict.fromkeys(self.fallbacks + breaks)),
        }


def checkpoint_and_compile(model: Any, compiler: Compiler, options: Options) -> None:
    """Both replace `forward` on the instance: parameters keep their names, and FSDP2's hooks stay outside the graph."""
    if options.jit_backend != "eager":
        skip_hub_kernel_routing(model)
    whole = options.compile_scope == "model" and options.jit_backend != "eager"
    if whole and options.jit_backend == "thunder+jit":
        whole = False
        compiler.fallbacks.append("to one graph a block: thunder.jit cannot trace a whole transformers model")
    for block in find_blocks(model):
        forward = block.forward
        if options.jit_backend == "inductor" and not whole:
            # Inside the graph, inductor leaves out of the recomputation what the backward pass does not need.
            forward = compiler.compile(forward, call_checkpointed if options.gradient_checkpointing else call)
        else:
            if options.jit_backend != "eager" and not whole:
                forward = compiler.compile(forward)
            if options.gradient_checkpointing:
                forward = functools.partial(call_checkpointed, forward)
        block.forward = forward
    if whole:
        base_of(model).forward = compiler.compile(base_of(model).forward)
