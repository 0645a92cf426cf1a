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
from torch.fx import GraphModule

from peftbench.core.clock import mark, seconds_between
from peftbench.core.compat.thunder import THUNDER_EXECUTOR_PACKAGES, import_thunder, mend_thunder_cudnn
from peftbench.core.errors import InputError, first_line

from ..compat.compilers import SCRIPT_DYNAMO_SETTING, SCRIPT_IMPORTS, foreign_operator_name, import_lines
from .capture import Part, all_nodes
from .timing import Call, Exercise, flat_span, random_state, relative_error, synchronize, worst_error

IMPORTS = f"""from __future__ import annotations

import base64, contextlib, copy, functools, importlib, itertools, math, statistics, sys, time, traceback
import warnings, zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
{SCRIPT_IMPORTS}"""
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


def compiled(module: Any, backend: str, executors: list[str] | None) -> Any:
    """`executors` are Thunder's, by name. None gives its defaults."""
    if backend == "eager":
        return module
    if backend == "inductor":
        return torch.compile(module, dynamic=False)
    thunder = import_thunder()
    known = {str(executor.name): executor for executor in thunder.get_all_executors()}
    if "cudnn" in (executors or ()):
        mend_thunder_cudnn()
    chosen = None if executors is None else [known[name] for name in executors]
    return thunder.jit(module, **thunder.dynamo.ThunderCompiler(executors=chosen).thunder_options)


def compare(module: Any, call: Call, places: list[int], executors: list[str] | None) -> int:
    """Time the part under the executors on the command line, or under all. Fails if one does."""
    exercise = Exercise.of(module, call, places)
    wanted = exercise.reference(module)
    every = ["eager", "inductor", "thunder"]
    names = [name.lower() for name in sys.argv[1:]] or every
    if not set(names) <= set(every):
        sys.exit(f"Name any of {', '.join(every)}, or none for all.")
    status = 0
    for name in names:
        try:
            function = compiled(module, name, executors)
            made = exercise.run(function)
            for number, seconds in enumerate(exercise.time(function, 20)):
                direction = ("forward", "backward")[number]
                error = f"{worst_error(made[number], wanted[number]):.1e}" if wanted else "-"
                print(f"{name:<9}{direction:<9}{statistics.median(seconds) * 1e3:10.3f} ms  error {error}")
        except Exception:
            status = 1
            traceback.print_exc()
    return status


# A script holds the source of these. Each global name that they use must be among them, in CONSTANTS or in IMPORTS.
COPIED = (
    tensor, Call, Exercise, worst_error, relative_error, mark, seconds_between, synchronize, random_state, InputError,
    first_line, import_thunder, mend_thunder_cudnn, compiled, compare,
)  # fmt: skip
CONSTANTS = {"THUNDER_EXECUTOR_PACKAGES": THUNDER_EXECUTOR_PACKAGES}


def values_of(x: Tensor) -> Any:
    """As `tensor` takes them."""
    flat = flat_span(x)
    if x.is_floating_point() and len(flat) > FEW:
        real = x.detach().float()
        if real.abs().max() < 1e18:  # Not a mask.
            figures = (real.mean(), real.std(correction=0), *real.aminmax())
            return (len(flat), *(figure.item() for figure in figures))
    memory = flat.cpu().view(torch.uint8).numpy().tobytes()
    return base64.b64encode(zlib.compress(memory)).decode()


def source_of(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    layout = f"{list(x.shape)}, {list(x.stride())}, {x.dtype}, {x.device.type!r}"
    return f"tensor({layout}, {x.requires_grad}, {values_of(x)!r})"


def indented(source: str) -> str:
    return textwrap.indent(source, "    ")


def classes(module: GraphModule, name: str, imports: set[str]) -> list[str]:
    """The module's source, after that of the bodies of its higher-order operators. It adds to `imports`."""
    code = module.graph.python_code("self")
    imports.update(import_lines(code.globals))
    bodies: list[str] = []
    members = ["super().__init__()"]
    targets = [str(node.target) for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    for target in dict.fromkeys(targets):
        member = getattr(module, target)
        if isinstance(member, GraphModule):
            bodies += classes(member, f"{name}_{target}", imports)
            members.append(f"self.{target} = torch.fx.symbolic_trace({name}_{target}())")
        else:
            members.append(f"self.register_buffer({target!r}, {source_of(member)})")
    constructor = "def __init__(self):\n" + indented("\n".join(members))

    # fx puts all the parameters on one line.
    parameters = "".join(f"    {node.target},\n" for node in module.graph.find_nodes(op="placeholder"))
    _, _, statements = code.src[code.src.index("def forward") :].partition("\n")
    forward = f"def forward(\n    self,\n{parameters}):\n{statements.rstrip()}"
    return [*bodies, f"class {name}(torch.nn.Module):\n" + indented(f"{constructor}\n\n{forward}")]


def shorten_names(source: str) -> str:
    """dynamo names a weight by its whole path. Names stay as they are if the short ones would clash."""
    words = set(re.findall(r"\w+", source))
    noise = r"^l_(function_)?self_(?=modules)|modules_|parameters_|default_|base_layer_"
    short = {word: re.sub(noise, "", word) for word in words if re.match(r"l_\w*_parameters_", word)}
    clash = len({short.get(word, word) for word in words}) < len(words)
    if clash or not all(map(str.isidentifier, short.values())):
        return source
    return re.sub(r"\w+", lambda word: short.get(word[0], word[0]), source)


def foreign_operators(module: GraphModule) -> list[str]:
    """Those that a package other than torch defines."""
    names = {foreign_operator_name(node.target) for node in all_nodes(module)}
    return sorted(name for name in names if name is not None)


def opening_comment(part: Part) -> str:
    lines = [
        f"{part.label}, from torch {torch.__version__}. Name eager, inductor or thunder to run only those.",
        f"Floating-point inputs of over {FEW} values are random, at the real ones' scale. The others are real.",
        *(f"Thunder's backend gives it to inductor: {reason}" for reason in part.reasons[:3]),
        *(f"First import the package that defines {name}." for name in foreign_operators(part.module)),
    ]
    return "\n".join(f"# {line}" for line in lines)


def make_call_source(part: Part) -> str:
    call = part.call
    names = [node.name for node in part.module.graph.find_nodes(op="placeholder")]
    inputs = "".join(f"        {source_of(x)},  # {name}\n" for name, x in zip(names, call.inputs, strict=True))
    modes = f"torch.device({call.device.type!r}), {call.grad}, {call.autocast}, {call.changed}"
    return f"def make_call():\n    inputs = [\n{inputs}    ]\n    return Call(inputs, {modes})"


def main_source(part: Part, executors: list[str] | None) -> str:
    statements = [
        "torch.manual_seed(0)",
        SCRIPT_DYNAMO_SETTING,
        *(f"torch.backends.cuda.enable_{kind}_sdp(False)" for kind in part.kernels_off),
        f"sys.exit(compare(Part(), make_call(), {sorted(part.differentiated)}, {executors}))",
    ]
    return 'if __name__ == "__main__":\n' + indented("\n".join(statements))


def script(part: Part, executors: list[str] | None) -> str:
    imports: set[str] = set()
    modules = classes(part.module, "Part", imports)
    blocks = [
        "\n".join([opening_comment(part), IMPORTS, *sorted(imports - {"import torch"})]),
        *modules,
        make_call_source(part),
        *(f"{name} = {value!r}" for name, value in CONSTANTS.items()),
        *(inspect.getsource(helper).strip() for helper in COPIED),
        main_source(part, executors),
    ]
    return shorten_names("\n\n\n".join(blocks) + "\n")
