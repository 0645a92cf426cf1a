"""Programs that were written against a release keep working, with the package and with the single file."""

import importlib
import inspect
import re
import sys

import pytest
from promised import COMMANDS, RUNS, is_function, outcome, parameters, parsed, parser_of, releases

import benchmark_peft
from peftbench.commands import run

MODULES = [pytest.param(module, names, id=module) for one in releases("names") for module, names in one.items()]


def takes_the_same_calls(released, function):
    """Later parameters may be added, if no call needs them. No call can name a *args or a **kwargs."""
    released = [re.sub(r"^(VAR_\w+) .*", r"\1", one) for one in released]
    now = [re.sub(r"^(VAR_\w+) .*", r"\1", one) for one in parameters(function)]
    added = [one for one in now if one not in released]
    in_order = [one for one in released if one.startswith("POSITIONAL")]
    optional = all("=" in one or one.startswith("VAR_") for one in added)
    return set(released) <= set(now) and now[: len(in_order)] == in_order and optional


def breaks(name, released, value):
    """How `value` falls short of what was released under that name."""
    if released.get("parameters") is not None and not takes_the_same_calls(released["parameters"], value):
        yield f"{name} takes {parameters(value)}, not {released['parameters']}"
    if "bases" not in released:
        return
    if not set(released["bases"]) <= {base.__name__ for base in inspect.getmro(value)}:
        yield f"{name} is no longer each of {released['bases']}"
    for member, taken in released["members"].items():
        if not hasattr(value, member):
            yield f"{name}.{member} is gone"
        elif taken is not None and not is_function(getattr(value, member)):
            yield f"{name}.{member} is no longer a method"
        elif taken is not None:
            yield from breaks(f"{name}.{member}", {"parameters": taken}, getattr(value, member))


@pytest.mark.parametrize(("module_name", "names"), MODULES)
def test_released_names_take_the_same_calls(module_name, names):
    module = importlib.import_module(module_name)
    assert [name for name in names if not hasattr(module, name)] == []
    assert [text for name in names for text in breaks(name, names[name], getattr(module, name))] == []


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda a, b=1: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a, b=2: None, False),
        (lambda a, b: None, False),
        (lambda x, b=1: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_a_changed_signature_is_noticed(function, kept):
    assert takes_the_same_calls(parameters(lambda a, b=1: None), function) == kept


@pytest.mark.parametrize("command", [*COMMANDS, "the file"])
def test_released_flags_keep_their_defaults_choices_and_abbreviations(command):
    parser = benchmark_peft.build_parser() if command == "the file" else parser_of(command)
    for release in releases("flags"):
        for flag, released in release["run" if command == "the file" else command].items():
            assert parser.get_default(released["name"]) == released["default"], flag
            meaning = parsed(parser, [flag, *released["words"]])
            assert meaning is not None, flag
            assert set(meaning) <= {released["name"]}, flag
            for spelling in released["spellings"]:
                assert parsed(parser, [spelling, *released["words"]]) == meaning, spelling
            for choice in released["choices"]:
                assert parsed(parser, [flag, choice]) is not None, (flag, choice)


@pytest.mark.parametrize("main", [benchmark_peft.main, run.main], ids=["file", "package"])
@pytest.mark.parametrize("name", RUNS)
def test_seeded_runs_keep_their_status_keys_and_losses(name, main, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmark-peft"])
    found = outcome(main, RUNS[name], tmp_path)
    for released in (release[name] for release in releases("runs") if name in release):
        assert (found["exit"], found["tokens"]) == (released["exit"], released["tokens"])
        assert set(released["keys"]) - set(found["keys"]) == set()
        assert found["losses"] == pytest.approx(released["losses"], rel=1e-5)
        assert found["grad_norms"] == pytest.approx(released["grad_norms"], rel=1e-4)


def test_a_commands_error_is_caught_as_the_files(tmp_path):
    stored = importlib.import_module("peftbench.commands.stored")
    with pytest.raises(benchmark_peft.InputError, match="Cannot read"):
        stored.read_run(tmp_path / "absent.json")
