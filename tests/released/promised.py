"""What a release offers, as data. The files beside this one hold it for each release, and are never regenerated.

To record a new release, run this in its checkout: python tests/released/promised.py N
"""

import argparse
import ast
import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SAMPLE = ROOT / "tests/formats/run-1"
LOADED = f"--model {SAMPLE}/model --load-weights --dataset {SAMPLE}/rows.jsonl"
EVERY_RUN = "--device cpu --model tiny --seq-length 32 --max-steps 4 --lr 1e-2"
RUNS = {
    "defaults": "",
    "varying lengths": "--seed 7 --var-seq-length --mbs 2 --grad-acc-steps 2 --lora-dropout 0.1",
    "full": "--method full --loss chunked --gradient-checkpointing --strategy fsdp2",
    "packed and checked": f"{LOADED} --packing --check --lora-rank 4",
    "qlora": f"{LOADED} --method qlora --check --strategy ddp",
    "simulated": "--simulate-world-size 4",
    "failed": "--model ./absent",
}
COMMANDS = ("run", "plan", "sweep", "compare", "report", "graphs", "peers")
VALUES = ("2", "0.5", "3%", "stock=sh")  # One of them suits any flag that has no choices.


def releases(kind):
    return [json.loads(path.read_text()) for path in sorted(HERE.glob(f"{kind}-*.json"))]


def default_text(value):
    """A default that is an object, or that depends on the machine, is held only to exist."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return "..."
    return "..." if sys.executable in repr(value) else repr(value)


def parameters(function):
    """Each as `KIND name` or `KIND name=default`."""
    found = []
    for one in inspect.signature(function).parameters.values():
        default = "" if one.default is one.empty else f"={default_text(one.default)}"
        found.append(f"{one.kind.name} {one.name}{default}")
    return found


def is_function(value):
    return inspect.isfunction(inspect.unwrap(value)) if callable(value) else False


def describe_class(kind):
    members = {}
    for name in vars(kind):
        if not name.startswith("_") or name in ("__call__", "__enter__", "__exit__", "__getitem__"):
            member = getattr(kind, name)
            members[name] = parameters(member) if is_function(member) else None
    has_own_constructor = "__init__" in vars(kind) or "_fields" in vars(kind)
    return {
        "bases": [base.__name__ for base in kind.__mro__[1:]],
        "parameters": parameters(kind) if has_own_constructor else None,
        "members": members,
    }


def describe(value):
    if inspect.isclass(value) and value.__module__.startswith(("benchmark_peft", "peftbench")):
        return describe_class(value)
    return {"parameters": parameters(value)} if is_function(value) else {}


def own_names(module):
    """Those that the module defines, or lists in `__all__`."""
    names = list(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.append(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            names += [one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)]
    return [name for name in dict.fromkeys(names) if hasattr(module, name) and not name.startswith("_")]


def record_names():
    package = importlib.import_module("peftbench")
    found = {}
    for name in ["benchmark_peft", *(one.name for one in pkgutil.walk_packages(package.__path__, "peftbench."))]:
        if name != "peftbench.addons.liger":  # It needs a GPU's packages.
            module = importlib.import_module(name)
            found[name] = {own: describe(getattr(module, own)) for own in own_names(module)}
    return found


def parser_of(command):
    """The parser that answers the command's --help."""
    seen = []
    with (
        patch.object(argparse.ArgumentParser, "print_help", lambda parser, *_: seen.append(parser)),
        patch.object(sys, "argv", ["peftbench"]),
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module(f"peftbench.commands.{command}").main(["--help"])
    return seen[0]


def parsed(parser, words):
    """The values that these words change, or None if they are refused."""
    positional = ["path"] * any(action.nargs == "+" and not action.option_strings for action in parser._actions)
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemExit):
        defaults = vars(parser.parse_args(positional))
        given = vars(parser.parse_args([*positional, *words]))
        return json.loads(json.dumps({name: value for name, value in given.items() if value != defaults[name]}))
    return None


def record_flags(parser):
    found = {}
    for action in parser._actions:
        for flag in action.option_strings if action.dest != "help" else ():
            choices = list(action.choices or ())
            others = [choice for choice in choices if choice != action.default]
            candidates = [[]] if action.nargs == 0 else [[value] for value in others or VALUES]
            words = next(words for words in candidates if parsed(parser, [flag, *words]) is not None)
            meaning = parsed(parser, [flag, *words])
            prefixes = [flag[:length] for length in range(3, len(flag) + 1) if not "--help".startswith(flag[:length])]
            found[flag] = {
                "name": action.dest,
                "default": parser.get_default(action.dest),
                "choices": choices,
                "words": words,
                "spellings": [one for one in prefixes if parsed(parser, [one, *words]) == meaning],
            }
    return found


def key_paths(value, path=""):
    if isinstance(value, list):
        return {inner for item in value for inner in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict) or path == ".environment.versions":
        return set()
    return {inner for key, item in value.items() for inner in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}


def outcome(main, flags, folder):
    output = Path(folder) / "result.json"
    try:
        status = main(f"{EVERY_RUN} {flags} --output {output}".split())
    except SystemExit as ending:
        status = ending.code
    result = json.loads(output.read_text())
    steps = [] if result["simulation"] else result["steps"]
    return {
        "exit": status,
        "keys": sorted(path for path in key_paths(result) if not path.startswith(".warnings[]")),
        "tokens": [step["tokens"] for step in result["steps"]],
        "losses": [step["loss"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
    }


def write(kind, number, content):
    """A line for each entry of each section."""
    sections = []
    for name, section in content.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        sections.append(f" {json.dumps(name)}: {{\n{lines}\n }}")
    with (HERE / f"{kind}-{number}.json").open("x") as file:
        file.write("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main = importlib.import_module("benchmark_peft").main
    write("names", sys.argv[1], record_names())
    with tempfile.TemporaryDirectory() as scratch:
        write("runs", sys.argv[1], {name: outcome(main, flags, scratch) for name, flags in RUNS.items()})
    write("flags", sys.argv[1], {command: record_flags(parser_of(command)) for command in COMMANDS})
