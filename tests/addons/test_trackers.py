import json
import os
import struct
import sys
import threading
from pathlib import Path

import psutil
import pytest
from harness import FORMATS

from peftbench.addons import trackers


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test sees the user's W&B settings, and none can go online."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    for name, value in {"HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def result():
    """As after resuming at step 3, with a loss that was not finite."""
    result = json.loads((FORMATS / "result-1.json").read_text())
    del result["steps"][:3]
    result["steps"][1]["loss"] = None
    return result


@pytest.fixture
def wandb():
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def curves_of(result):
    curves = {
        f"train/{key}": {step["step"]: step[key] for step in result["steps"] if step[key] is not None}
        for key in ("loss", "grad_norm", "seconds")
    }
    return curves | {"train/tokens_per_second": {step["step"]: 32 / step["seconds"] for step in result["steps"]}}


def events_in(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reader.EventAccumulator(str(folder)).Reload()


def wandb_records(folder):
    """The run's file is a LevelDB log: a header, then blocks of 32 KiB that hold pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("*.wandb")
    data = file.read_bytes()
    at = 7
    record = b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(record)
            record = b""
        left_in_block = -at % 32768
        if left_in_block < 7:  # No header fits, so it is padding.
            at += left_in_block


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_tensorboard_gets_the_steps_the_config_and_the_headline(result, tmp_path, capfd):
    pytest.importorskip("tensorboard")
    assert trackers.report("tensorboard", result, tmp_path / "saved") == str(tmp_path / "saved/tensorboard")
    assert capfd.readouterr().out == ""
    events = events_in(tmp_path / "saved/tensorboard")
    for tag, curve in curves_of(result).items():
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(curve)
    assert [e.value for e in events.Scalars("throughput/tokens_per_second_per_gpu")] == pytest.approx([3091.4309])
    assert "throughput/mfu" not in events.Tags()["scalars"]
    text = events.Tensors("config/text_summary")[0].tensor_proto.string_val[0].decode()
    config = json.loads(text.strip("`").removeprefix("json"))
    assert (config["lora_rank"], config["command"]) == (16, result["command"])
    assert "dataset" not in config


def test_tensorboard_writes_under_runs_without_a_folder(result):
    pytest.importorskip("tensorboard")
    where = Path(trackers.report("tensorboard", result, None))
    assert where.parent == Path("runs")
    assert len(events_in(where).Scalars("train/seconds")) == 7


def test_tensorboard_shows_a_repeated_step_once(result, tmp_path):
    pytest.importorskip("tensorboard")
    trackers.report("tensorboard", result, tmp_path)
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # Files sort by the second in which they began.
    where = trackers.report("tensorboard", result | {"steps": result["steps"][4:]}, tmp_path)
    assert [event.step for event in events_in(where).Scalars("train/seconds")] == list(range(3, 10))


def test_wandb_gets_the_steps_the_config_and_the_headline(result, tmp_path, capfd, wandb):
    where = Path(trackers.report("wandb", result, tmp_path / "saved"))
    wandb.teardown()
    assert capfd.readouterr().out == ""
    assert where.parent == tmp_path / "saved/wandb"
    records = list(wandb_records(where))
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for tag, curve in curves_of(result).items():
        assert {row["_step"]: row[tag] for row in rows if tag in row} == curve
    summary = as_dict(item for record in records for item in record.summary.update)
    assert summary["throughput/tokens_per_second_per_gpu"] == result["throughput"]["tokens_per_second_per_gpu"]
    assert "throughput/mfu" not in summary
    config = as_dict(item for record in records for item in record.run.config.update)
    assert (config["lora_rank"], config["environment"]["device_name"]) == (16, "AMD EPYC")
    assert "dataset" not in config


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_run_without_steps_is_reported(name, result, request):
    if name == "wandb":
        request.getfixturevalue("wandb")
    else:
        pytest.importorskip(name)
    assert Path(trackers.report(name, result | {"steps": [], "throughput": None}, None)).is_dir()


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
@pytest.mark.parametrize("logs", [False, True])
def test_a_missing_package_is_refused_even_beside_a_folder_of_its_logs(name, logs, tmp_path, monkeypatch):
    if logs:
        (tmp_path / name).mkdir()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=rf"pip install '\.\[{name}\]'"):
        patch.delitem(sys.modules, name, raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        trackers.require([name])


def test_an_unknown_tracker_is_refused():
    with pytest.raises(ValueError, match="takes tensorboard and wandb, not mlflow"):
        trackers.require(["mlflow"])


@pytest.mark.parametrize(
    ("variables", "file", "text"),
    [
        ({"WANDB_MODE": "offline"}, "other", ""),
        ({"WANDB_API_KEY": "made-up"}, "other", ""),
        ({}, "wandb/settings", "[default]\nmode = offline\n"),
        ({}, ".netrc", "machine api.wandb.ai login user password made-up\n"),
        ({"NETRC": "keys", "WANDB_BASE_URL": "https://own.invalid"}, "keys", "machine own.invalid login u password p"),
    ],
)
def test_wandb_needs_credentials_or_offline_mode(variables, file, text, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_MODE")
    (tmp_path / ".netrc").write_text("machine other.invalid login user password made-up\n")
    with pytest.raises(ValueError, match=r"wandb login.*WANDB_MODE=offline"):
        trackers.require(["wandb"])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    before = {*threading.enumerate(), *psutil.Process().children()}
    trackers.require(["wandb"])
    assert {*threading.enumerate(), *psutil.Process().children()} <= before
