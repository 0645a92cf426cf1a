"""Writes a part as a script that needs only torch and Thunder."""

import base64
import inspect
import re
import statistics
import sys
import textwrap
import traceback
import zlib
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.fx import GraphModule
from torch.fx.graph_module import _format_import_block
from torch.package import sys_importer

from peftbench.core.clock import mark, seconds_between
from peftbench.core.compat.thunder import import_thunder, mend_thunder_cudnn
from peftbench.core.errors import InputError, first_line

from .capture import Part
from .timing import Call, Exercise, flat_span, random_state, synchronize, worst_error

IMPORTS = """from __future__ import annotations

import base64, contextlib, copy, functools, importlib, itertools, math, statistics, sys, time, traceback
import warnings, zlib
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch._dynamo
from torch import Tensor
from torch.utils._pytree import tree_leaves"""
FEW = 256  # Floats that are kept as they were.


def tensor(shape: list[int], stride: list[int], dtype: torch.dtype, device: str, grad: bool, values: Any) -> Tensor:
    """`values` is the real memory, compressed; or its size, mean, standard deviation, least and greatest."""
    if isinstance(values, str):
        raw = bytearray(zlib.decompress(base64.b64decode(values)))
        flat = torch.frombuffer(raw, dtype=dtype).clone() if raw else torch.empty(0, dtype=dtype)
    else:
        size, mean, spread, low, high = values
        flat = (torch.randn(size, device=device) * spread + mean).clamp(low, high).to(dtype)
    return flat.to(device).as_strided(shape, stride).detach().requires_grad_(grad)


def compare(module: Any, call: Call, places: list[int], executors: list[str] | None) -> int:
    """Time the part under the executors on the command line, or under all. Fails if one does."""
    exercise, status = Exercise.of(module, call, places), 0
    wanted = exercise.reference(module)
    every = ["eager", "inductor", "thunder"]
    if not set(names := [name.lower() for name in sys.argv[1:]] or every) <= set(every):
        sys.exit(f"Name any of {', '.join(every)}, or none for all.")
    for name in names:
        try:
            if name == "thunder":
                thunder = import_thunder()
                known = {str(one.name): one for one in thunder.get_all_executors()}
                if "cudnn" in (executors or ()):
                    mend_thunder_cudnn()
                backend = thunder.dynamo.ThunderCompiler(executors=executors and [known[one] for one in executors])
                function = thunder.jit(module, **backend.thunder_options)
            else:
                function = {"eager": module, "inductor": torch.compile(module, dynamic=False)}[name]
            made = exercise.run(function)
            errors = [f"{worst_error(one, wanted[at]):.1e}" if wanted else "-" for at, one in enumerate(made)]
            for direction, seconds, error in zip(("forward", "backward"), exercise.time(function, 20), errors):  # noqa: B905
                print(f"{name:<9}{direction:<9}{statistics.median(seconds) * 1e3:10.3f} ms  error {error}")
        except Exception:
            status = 1
            traceback.print_exc()
    return status


def source_of(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    flat = flat_span(x)
    if x.is_floating_point() and len(flat) > FEW and x.detach().float().abs().max() < 1e18:  # Not a mask.
        real = x.detach().float()
        values: Any = (len(flat), *(one.item() for one in (real.mean(), real.std(correction=0), *real.aminmax())))
    else:
        values = base64.b64encode(zlib.compress(flat.cpu().view(torch.uint8).numpy().tobytes())).decode()
    return f"tensor({list(x.shape)}, {list(x.stride())}, {x.dtype}, {x.device.type!r}, {x.requires_grad}, {values!r})"


def classes(module: GraphModule, name: str, imports: set[str]) -> list[str]:
    """The module's source, after that of the bodies of its higher-order operators."""
    code, found = module.graph.python_code("self"), list[str]()
    imports.update(_format_import_block(code.globals, sys_importer).splitlines())
    members = ["super().__init__()"]
    for target in dict.fromkeys(
        str(node.target) for node in module.graph.nodes if node.op in ("get_attr", "call_module")
    ):
        if isinstance(member := getattr(module, target), GraphModule):
            found += classes(member, f"{name}_{target}", imports)
            members.append(f"self.{target} = torch.fx.symbolic_trace({name}_{target}())")
        else:
            members.append(f"self.register_buffer({target!r}, {source_of(member)})")
    start = "def __init__(self):\n" + textwrap.indent("\n".join(members), "    ")
    names = "".join(f"    {node.target},\n" for node in module.graph.find_nodes(op="placeholder"))
    body = code.src[code.src.index("def forward") :].partition("\n")[2].rstrip()
    forward = f"def forward(\n    self,\n{names}):\n{body}"
    return [*found, f"class {name}(torch.nn.Module):\n" + textwrap.indent(f"{start}\n\n{forward}", "    ")]


def shorten_names(source: str) -> str:
    """dynamo names a weight by its whole path. Names stay as they are if the short ones would clash."""
    words = set(re.findall(r"\w+", source))
    noise = r"^l_(function_)?self_(?=modules)|modules_|parameters_|default_|base_layer_"
    short = {word: re.sub(noise, "", word) for word in words if re.match(r"l_\w*_parameters_", word)}
    if len({short.get(word, word) for word in words}) < len(words) or not all(map(str.isidentifier, short.values())):
        return source
    return re.sub(r"\w+", lambda word: short.get(word[0], word[0]), source)


def foreign_operators(module: GraphModule) -> list[str]:
    """Those that a package other than torch defines."""
    nodes = [node for inner in module.modules() if isinstance(inner, GraphModule) for node in inner.graph.nodes]
    names = {getattr(node.target, "_qualified_op_name", getattr(node.target, "_name", "")) for node in nodes}
    return sorted(name for name in names if name in OPDEFS or name.startswith("triton_kernel_wrapper"))


def script(part: Part, executors: list[str] | None) -> str:
    imports, call = set[str](), part.call
    modules = classes(part.module, "Part", imports)
    about = [
        f"{part.label}, from torch {torch.__version__}. Name eager, inductor or thunder to run only those.",
        f"Floating-point inputs of over {FEW} values are random, at the real ones' scale. The others are real.",
        *(f"Thunder's backend gives it to inductor: {reason}" for reason in part.reasons[:3]),
        *(f"First import the package that defines {name}." for name in foreign_operators(part.module)),
    ]
    names = [node.name for node in part.module.graph.find_nodes(op="placeholder")]
    inputs = "".join(f"        {source_of(x)},  # {name}\n" for name, x in zip(names, call.inputs, strict=True))
    modes = f"torch.device({call.device.type!r}), {call.grad}, {call.autocast}, {call.changed}"
    helpers = (
        tensor,
        Call,
        Exercise,
        worst_error,
        mark,
        seconds_between,
        synchronize,
        random_state,
        InputError,
        first_line,
        import_thunder,
        mend_thunder_cudnn,
        compare,
    )
    blocks = [
        "".join(f"# {line}\n" for line in about) + "\n".join([IMPORTS, *sorted(imports - {"import torch"})]),
        *modules,
        f"def make_call():\n    inputs = [\n{inputs}    ]\n    return Call(inputs, {modes})",
        *(inspect.getsource(helper).strip() for helper in helpers),
        'if __name__ == "__main__":\n    torch.manual_seed(0)\n'
        "    torch._dynamo.config.use_lazy_graph_module = False  # Thunder trips on them from torch 2.13.\n"
        + "".join(f"    torch.backends.cuda.enable_{kind}_sdp(False)\n" for kind in part.kernels_off)
        + f"    sys.exit(compare(Part(), make_call(), {sorted(part.differentiated)}, {executors}))\n",
    ]
    return shorten_names("\n\n\n".join(blocks))
