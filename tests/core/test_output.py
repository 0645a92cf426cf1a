"""What a run prints and writes: nothing is lost with standard output, and no secret gets out."""

import contextlib
import ctypes
import functools
import json
import os
import re
import sys
from unittest.mock import patch

import forked
import pytest
import torch.distributed as dist
from harness import FORMATS

from peftbench.commands import compare
from peftbench.commands import run as program
from peftbench.core.command_line import parse_options, read_options
from peftbench.core.errors import InputError
from peftbench.core.output import json_text
from peftbench.core.publish import thunder_lines
from peftbench.core.redact import redacted


def with_broken_stdout(how, flags):
    if how == "closed":
        os.close(1)
        sys.stdout = None
    elif how == "full":
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    else:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
    program.main(f"--device cpu --seq-length 8 --max-steps 3 {flags}".split())


def run_with_broken_stdout(how, flags, folder):
    ended = forked.finish([forked.spawn({}, folder, functools.partial(with_broken_stdout, how, flags))], folder)
    assert "Cannot write to standard output" in ended["stderr"]
    assert "Traceback" not in ended["stderr"]
    return ended


@pytest.mark.parametrize("how", ["closed", "full", "unread"])
def test_the_file_is_written_whatever_becomes_of_standard_output(how, tmp_path):
    assert run_with_broken_stdout(how, f"--output {tmp_path}/r.json", tmp_path)["exits"] == [0]
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "ok"


def test_a_comparison_is_written_although_standard_output_is_full(tmp_path):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert compare.main([str(FORMATS / "result-1.json"), "--output", str(tmp_path / "table.json")]) == 0
    assert len(json.loads((tmp_path / "table.json").read_text())["rows"]) == 1


@pytest.mark.parametrize(("flags", "words"), [("", "tokens/s/GPU"), ("--output -", '"schema_version": 1')])
def test_figures_that_standard_output_refuses_go_to_standard_error(flags, words, tmp_path):
    ended = run_with_broken_stdout("full", flags, tmp_path)
    assert (ended["exits"], words in ended["stderr"]) == ([1], True)


@pytest.mark.parametrize(
    "flag",
    [
        "--dataset=dir/*/*.json",
        "--dataset=**/?.json",
        "--dataset=~/dir/step-1/a.json",
        "--resume=dir/step-1",
        "--save-dir=dir",
    ],
)
def test_the_result_replaces_no_input_however_that_is_named(flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "dir/step-1").mkdir(parents=True)
    (tmp_path / "dir/step-1/a.json").write_text("[]")
    (tmp_path / "dir/result.txt").write_text("an earlier table")
    with pytest.raises(InputError, match="input"):
        read_options([flag, "--output=dir/step-1/a.json"])
    assert read_options([flag, "--output=dir/result.txt"]).output == "dir/result.txt"


def with_a_chatty_library():
    """As NCCL with NCCL_DEBUG=INFO: into C's buffer, while the group is made and destroyed, and at the exit."""
    libc = ctypes.CDLL(None)

    def chatty(function):
        return lambda *arguments, **settings: libc.puts(b"NCCL INFO") and function(*arguments, **settings)

    handlers = []
    with (
        patch.object(dist, "init_process_group", chatty(dist.init_process_group)),
        patch.object(dist, "destroy_process_group", chatty(dist.destroy_process_group)),
        patch("atexit.register", lambda handler, *_, **__: handlers.append(handler) or handler),
    ):
        status = forked.script("--max-steps 3 --strategy ddp")()
    handlers[-1]()  # A forked process runs none by itself.
    libc.puts(b"NCCL INFO")
    libc.fflush(None)
    return status


def test_what_a_library_prints_as_the_ranks_part_stays_out_of_the_json(tmp_path):
    processes, _store = forked.start(2, tmp_path, with_a_chatty_library)
    ended = forked.finish(processes, tmp_path)
    assert json.loads(ended["stdout"])["status"] == "ok"
    assert ended["stderr"].count("NCCL INFO") == 6


def test_the_three_lines_of_thunders_script_are_logged_once_with_the_figures_of_all_ranks(tmp_path):
    result = forked.run(2, tmp_path, "--max-steps 5 --skip-iters 1 --strategy ddp")
    seconds = sum(step["seconds"] for step in result["steps"][1:])
    wanted = {
        r"Average iteration time \(after 1 warmup\): (\d+\.\d\d) ms$": seconds / 4 * 1000,
        r"Throughput \(after warmup\): (\d+\.\d\d) tokens/second$": 4 * 2 * 32 / seconds,
        r"Maximum allocated memory: (\d+\.\d\d) GB \(resident in host": result["memory"]["host_peak_bytes"] / 2**30,
    }
    for line, figure in wanted.items():
        found = re.findall(f"^{line}", result["stderr"], re.MULTILINE)
        assert list(map(float, found)) == pytest.approx([figure], abs=0.006)


def test_on_a_gpu_the_memory_line_gives_the_allocators_peak():
    result = json.loads((FORMATS / "result-1.json").read_text())
    result["memory"]["peak_allocated_bytes"] = 3 * 2**29
    assert thunder_lines(result)[2] == "Maximum allocated memory: 1.50 GB"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("--dataset 'https://me:pw@host/a.csv' --mbs 2", "--dataset 'https://me:***@host/a.csv' --mbs 2"),
        ("s3://key:a/b@c+d@bucket/rows", "s3://key:***@bucket/rows"),
        ("/tmp/https:/me:pw@host", "/tmp/https:/me:***@host"),
        ("redis://:1234@host", "redis://:***@host"),
        ("https://hf_abc@host/x", "https://***@host/x"),
        ("https://host/a?X-Amz-Signature=abc&rows=3&token=d", "https://host/a?X-Amz-Signature=***&rows=3&token=***"),
        ("http://host:8080/org/name@main", None),
        ("hf://datasets/org/name@main/a.csv", None),
        ("org/repo@v1:kernel, or me@host:/data/a@b", None),
    ],
)
def test_the_secrets_of_a_url_are_hidden_and_nothing_else(text, wanted):
    assert redacted(text) == (wanted or text)
    assert json.loads(json_text({"a": [{"b": text}]})) == {"a": [{"b": wanted or text}]}


@pytest.mark.parametrize("flag", ["--dataset", "--model", "--resume"])
def test_a_password_reaches_neither_the_result_nor_a_log(flag, bench):
    result = bench(f"{flag} https://me:hunter2@localhost/rows.jsonl --verbose")
    assert result["exit"] == 2
    assert "hunter2" not in str(result)
    assert all("me:***@localhost" in str(result[key]) for key in ("error", "command", "config", "stderr"))


def test_a_password_is_not_in_a_usage_error(capfd):
    with pytest.raises(SystemExit):
        parse_options(["--no-such-flag", "https://me:hunter2@localhost/rows.jsonl"])
    assert "me:***@localhost" in capfd.readouterr().err


def test_a_password_reaches_no_tracker(bench, rows_file, monkeypatch):
    logged = []
    monkeypatch.setattr("peftbench.addons.trackers.require", lambda _: None)
    monkeypatch.setattr("peftbench.addons.trackers.report", lambda _, result, __: logged.append(result))
    bench(f"--dataset {rows_file} --tokenizer https://me:hunter2@localhost/unused --report-to wandb")
    assert logged[0]["config"]["tokenizer"] == "https://me:***@localhost/unused"
    assert "hunter2" not in str(logged)
