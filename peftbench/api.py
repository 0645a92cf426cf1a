"""The Python interface. Each function takes its command's flags as keywords, and returns what --output writes.

Each also imports its own command, so that `import peftbench` stays quick.
"""

import difflib
import json
import numbers
import os
from collections.abc import Collection, Mapping
from typing import Any

from .core.command_line import read_options
from .core.derived import launched_ranks
from .core.errors import InputError
from .core.file_flags import negations
from .core.flags import Json, flag_name
from .core.options import FAST_EXTRAS, FLAGS, Options

RUN_KEYWORDS = (*FLAGS, *(declared.alias.removeprefix("--") for declared in FLAGS.values() if declared.alias))


def run(**flags: Any) -> Json:
    """One run, such as `run(model="tiny", max_steps=4)`. Its logs and summary go to standard error.

    It has a process of its own, so neither the caller's tensors nor an earlier run's patches reach its figures.
    Bad input raises InputError. Any other failure that leaves a result is returned, with its `status` and `error`.
    """
    from .commands.child import run_in_child

    if (launched_ranks() or 1) > 1:
        raise InputError("peftbench.run starts its own ranks. Call it outside torchrun, and give `devices`.")
    argv = command_line(flags, known=RUN_KEYWORDS)
    return run_in_child(argv, read_options(argv).output)


def plan(**flags: Any) -> Json:
    """An estimate of what fits, such as `plan(model="meta-llama/Llama-3.1-8B", gpu="h100", gpus=8)`.

    With `tokens` or `dataset` it also chooses. `gpu` and `measured` may be lists, and `price` a dict by kind of GPU.
    False rules a flag out of the choices.
    """
    import torch.distributed as dist

    from .commands import plan as command
    from .core.output import write_json

    if dist.is_initialized():
        raise InputError("A plan needs a process group of its own. Call it while this process has none.")
    own_flags = vars(command.build_parser().parse_args([]))
    if isinstance(flags.get("price"), Mapping):
        flags["price"] = [f"{kind}={price}" for kind, price in flags["price"].items()]
    argv = []
    if isinstance(flags.get("measured"), (list, tuple)):  # A path may hold a comma.
        argv = [f"--measured={value_text('measured', path)}" for path in flags.pop("measured")]
    argv += [flag_name(off) for name, off in negations().items() if flags.get(name) is False]
    own, job = command.read_arguments(argv + command_line(flags, known=[*RUN_KEYWORDS, *own_flags]))
    result = command.make_plan(own, job)
    write_json(result, job.output)
    return as_stored(result)


def compare(*paths: str | os.PathLike[str], **flags: Any) -> Json:
    """A comparison of result files or folders, such as `compare("before", "after", fail_if_slower="3%")`.

    A gate that fails raises nothing: its verdict is in the result's `gate`.
    """
    from .commands import compare as command
    from .core.output import write_text

    if not paths or not all(isinstance(path, (str, os.PathLike)) for path in paths):
        raise InputError(
            "peftbench.compare takes the paths of results or their folders, one an argument, as in compare(*paths). "
            "`run(output=...)` writes a result."
        )
    names = [os.fspath(path) for path in paths]
    names = [os.path.join(os.curdir, name) if name.startswith("-") else name for name in names]
    known = vars(command.build_parser().parse_args(names)).keys() - {"paths"}
    own = command.read_arguments([*names, *command_line(flags, known)])
    comparison = command.make_comparison(own)
    if own.output is not None:
        write_text(command.tables.render(comparison, own.format or command.format_for(own.output)), own.output)
    return as_stored(comparison)


def command_line(flags: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """None leaves a flag out, and False turns it off, also in `config`. A keyword is never an abbreviation."""
    words = []
    for name, value in flags.items():
        if name not in known:
            guesses = "".join(f" Did you mean {guess}?" for guess in difflib.get_close_matches(name, known, 1))
            raise InputError(f"There is no flag {name}.{guesses}")
        is_switch = name in FLAGS and isinstance(getattr(Options, name), bool)
        if is_switch and not isinstance(value, (bool, type(None))):
            raise InputError(f"{name} is {value!r:.60}, but it is a switch. Give Python's True or False.")
        may_be_on = flags.get("config") or (flags.get("fast") and name in FAST_EXTRAS)
        if value is True:
            words.append(flag_name(name))
        elif value is False and may_be_on and name in negations():
            words.append(flag_name(negations()[name]))
        elif value is not None and value is not False:
            items = value if isinstance(value, (list, tuple)) else [value]
            words.append(f"{flag_name(name)}={','.join(value_text(name, item) for item in items)}")
    return words


def value_text(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, (str, numbers.Real)) or "\0" in str(value):
        raise InputError(f"{name} is {value!r:.60}. Give text, a number or a path, as on the command line.")
    return str(value)


def as_stored(result: Json) -> Json:
    from .core.output import json_text

    return json.loads(json_text(result))
