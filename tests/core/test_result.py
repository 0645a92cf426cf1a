import hashlib
import json
import shlex
import types
import typing
from pathlib import Path

import pytest
from harness import ROOT, SCRIPT, missing_keys

from peftbench.core.command_line import parse_options
from peftbench.core.environment import new_report
from peftbench.core.options import Options
from peftbench.core.parallel.world import join_world
from peftbench.core.provenance import extension_hashes
from peftbench.core.publish import publish
from peftbench.core.resolve import resolve_options
from peftbench.core.result import Result
from peftbench.core.run import main, run
from peftbench.core.summary import summary

SAMPLE = json.loads((ROOT / "tests/formats/result-1.json").read_text())


def test_the_command_of_a_schema_1_result_still_gives_its_keys_and_values(bench):
    result = bench("", *shlex.split(SAMPLE["command"])[2:])
    assert missing_keys(SAMPLE, result) == []
    assert missing_keys(SAMPLE, result | {"model": {}}) != []
    for key in ("parameters_base", "parameters_trainable", "flops_per_token"):
        assert result["model"][key] == SAMPLE["model"][key]
    assert result["environment"]["script_sha256"] == hashlib.sha256(Path(SCRIPT).read_bytes()).hexdigest()


def test_the_config_of_a_schema_1_result_still_runs():
    options = resolve_options(Options(**SAMPLE["config"]))
    report = new_report(options)
    run(options, join_world(options), report, 0.0)
    assert len(report.result["steps"]) == len(SAMPLE["steps"])


def test_a_schema_1_result_can_be_summarised():
    assert f"tokens/s/GPU  {SAMPLE['throughput']['tokens_per_second_per_gpu']:,.0f} (95%" in summary(SAMPLE)


def test_a_failed_run_has_every_section_and_no_secret(bench, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    result = bench("--model ./absent --verbose")
    assert SAMPLE.keys() <= result.keys()
    assert (result["status"], result["throughput"]["tokens_per_second_per_gpu"]) == ("error", None)
    assert "hf_secret" not in str(result)


def test_standard_output_holds_only_the_json(capfd):
    flags = "--device cpu --max-steps 3 --output - --kernels sample_kernels:chatty"
    assert main(flags.split()) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["status"] == "ok"
    for words in ("tokens/s/GPU", "noise from Python", "noise from C", "the model is `tiny`"):
        assert words in err


@pytest.mark.parametrize("failing", ["write_text", "replace"])
def test_a_failed_write_keeps_the_old_file_and_prints_the_result(failing, tmp_path, capsys, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    (tmp_path / "result.json").write_text("old")
    monkeypatch.setattr(Path, failing, full_disk)
    assert not publish(SAMPLE, str(tmp_path / "result.json"))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("result.json", "old")]
    assert '"schema_version": 1' in capsys.readouterr().out


def undeclared(value, declared, path=""):
    """Where a value is not of its declared type."""
    origin, inner = typing.get_origin(declared), typing.get_args(declared)
    if origin is types.UnionType:
        return min((undeclared(value, one, path) for one in inner), key=lambda gaps: (path in gaps, len(gaps)))
    if typing.is_typeddict(declared) and isinstance(value, dict):
        fields = typing.get_type_hints(declared)
        gaps = [f"{path}.{key}" for key in (value.keys() - fields.keys()) | (declared.__required_keys__ - value.keys())]
        return gaps + [
            gap for key in fields if key in value for gap in undeclared(value[key], fields[key], f"{path}.{key}")
        ]
    if origin in (list, dict) and isinstance(value, origin):
        items = value.values() if origin is dict else value
        return [gap for item in items for gap in undeclared(item, inner[-1], f"{path}[]")]
    return [] if declared in (typing.Any, type(value)) or (declared, type(value)) == (float, int) else [path]


@pytest.mark.parametrize(
    "flags", ["--check --method qlora --dataset {rows}", "--simulate-world-size 2", "--model ./absent"]
)
def test_a_result_is_of_its_declared_type(flags, bench, rows_file):
    result = bench(flags.format(rows=rows_file))
    assert sorted(undeclared(result, Result)) == [".exit", ".stderr", ".stdout"]  # The fixture's own.
    assert ".timing.setup_seconds" in undeclared(result | {"timing": {"setup_seconds": "soon"}}, Result)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--save-dir out --profile out", []),
        ("--kernels fused --fp8 --dtype bfloat16 --cuda-graphs", ["cuda_graph", "fp8", "fused"]),
        ("--method qlora --activation-offload --dataset rows.csv", ["activation_offload", "data_files", "quantise"]),
        ("--kernels sample_kernels:right", ["kernels"]),
    ],
)
def test_each_add_on_that_shapes_the_steps_has_a_hash_of_its_own(flags, names):
    hashes = extension_hashes(parse_options(flags.split()))
    assert sorted(hashes) == [f"{name}_sha256" for name in names]
    assert len(set(hashes.values())) == len(names)


def test_a_run_records_its_add_ons_hash(bench):
    files = [ROOT / "peftbench/addons" / name for name in ("__init__.py", "compat.py", "activation_offload.py")]
    wanted = hashlib.sha256(b"".join(file.read_bytes() for file in files if file.exists())).hexdigest()
    assert bench("--activation-offload")["environment"]["activation_offload_sha256"] == wanted
