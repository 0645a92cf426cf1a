import hashlib
import json
import shlex
from pathlib import Path

import pytest
from harness import ROOT, SCRIPT, missing_keys

from peftbench.core.environment import new_report
from peftbench.core.options import Options
from peftbench.core.parallel.world import join_world
from peftbench.core.publish import publish
from peftbench.core.resolve import resolve_options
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
