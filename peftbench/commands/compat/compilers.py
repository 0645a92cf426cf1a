"""What `peftbench graphs` needs of autograd, dynamo, fx and inductor. torch 2.10 to 2.14 keep all of it private."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.graph_module import _format_import_block
from torch.package import sys_importer

from peftbench.core.compat.pytorch import defined_operator

# For a stand-alone script: what it needs in place of `compat.pytree`, and of `dynamo_for_thunder`.
SCRIPT_IMPORTS = "import torch._dynamo\nfrom torch.utils._pytree import tree_leaves"
SCRIPT_DYNAMO_SETTING = "torch._dynamo.config.use_lazy_graph_module = False  # Thunder trips on them from torch 2.13."


def write_count(x: Tensor) -> int:
    """It grows with each write in place, also through a view."""
    return x._version


def dynamo_for_thunder() -> AbstractContextManager[Any]:
    """Thunder trips on lazy graph modules from torch 2.13. Past its recompile limit, dynamo would run in eager."""
    return torch._dynamo.config.patch(use_lazy_graph_module=False, fail_on_recompile_limit_hit=True)


def break_reason(module: Any) -> str | None:
    """Why and where dynamo ended this graph, if it did so at a graph break."""
    reason = module.compile_subgraph_reason
    if not reason.graph_break:
        return None
    text = reason.reason.strip().splitlines()[0]
    if not reason.user_stack:
        return text
    frame = reason.user_stack[-1]
    return f"{text} at {frame.filename}:{frame.lineno}"


def compile_without_dynamo(module: GraphModule, inputs: list[Any]) -> Any:
    """With inductor. `torch.compile` would trace the graph again, and add guards to each call."""
    return torch._inductor.compile(module, inputs)


def backend_error(error: Exception) -> Exception:
    """dynamo and inductor wrap the error of a compiler in one of their own."""
    return getattr(error, "inner_exception", error)


def import_lines(names: dict[str, Any]) -> list[str]:
    """The imports that give the source of a graph these global names."""
    return _format_import_block(names, sys_importer).splitlines()


def foreign_operator_name(target: Any) -> str | None:
    """For a node's target, if it is a custom operator or a Triton kernel, which torch alone does not define."""
    name = getattr(target, "_qualified_op_name", getattr(target, "_name", ""))
    if defined_operator(name) is not None or name.startswith("triton_kernel_wrapper"):
        return name
    return None
