"""When one rank fails, every rank ends by itself, and one of them says why."""

import json
import os
import time

import forked
import pytest

from peftbench.core.parallel import watchdog


def assert_one_report(result, rank, words):
    assert (result["status"], result["failed_rank"]) == ("error", rank)
    assert result["error"].startswith("" if rank is None else f"Rank {rank}: ")
    assert words in result["error"]
    assert (result["stderr"].count("ERROR"), result["stderr"].count(result["error"])) == (1, 1)


@pytest.mark.parametrize(
    ("kernels", "rank", "words", "exits"),
    [
        ("raises", 2, "ZeroDivisionError in the timed steps", [1, 1, 1]),
        ("quits", 2, "SystemExit", [1, 1, 1]),
        ("killed", 2, "Killed or crashed", [1, 1, -9]),
        ("killed_while_others_are_deaf", 0, "Killed or crashed", [-9, 1, 1]),
    ],
)
def test_the_rank_and_the_cause_are_named(kernels, rank, words, exits, tmp_path):
    result = forked.run(3, tmp_path, f"--kernels sample_kernels:{kernels}")
    assert_one_report(result, rank, words)
    assert result["exits"] == exits
    assert [step["warmup"] for step in result["steps"]] == [True, True]


def test_the_rank_that_holds_the_store_may_be_the_one_that_dies(tmp_path):
    result = forked.run(3, tmp_path, "--kernels sample_kernels:killed_while_others_are_deaf", store_in_rank_0=True)
    assert_one_report(result, 0, "Killed or crashed")
    assert result["exits"] == [-9, 1, 1]


@pytest.mark.parametrize(
    ("flags", "rank", "words", "exits"),
    [
        ("stalls", 2, "Stalled in the timed steps, at sample_kernels.py:", [1, 1, 1]),
        ("stalls --strategy ddp", 2, "while other ranks waited", [1, 1, 1]),
        ("frozen", 2, "Stalled and silent", [1, 1, None]),
        ("all_stall", None, "All ranks stalled in the timed steps", [1, 1, 1]),
    ],
)
def test_a_stall_ends_the_run_at_the_time_out(flags, rank, words, exits, tmp_path):
    result = forked.run(3, tmp_path, f"--stall-timeout 3 --kernels sample_kernels:{flags}")
    assert_one_report(result, rank, words)
    assert "--stall-timeout 3 s" in result["error"]
    assert result["exits"] == exits


def test_ranks_that_are_slow_but_well_have_not_stalled(tmp_path):
    job = "--strategy ddp --grad-acc-steps 12 --max-steps 1 --skip-iters 0 --kernels sample_kernels:slow_but_well"
    result = forked.run(2, tmp_path, f"--stall-timeout 2 {job}")
    assert (result["status"], result["exits"]) == ("ok", [0, 0])


def test_the_ranks_do_not_outlive_their_launcher(tmp_path):
    processes, store = forked.start(2, tmp_path, forked.script("--verbose --kernels sample_kernels:all_stall"))
    while processes[0].is_alive() and not any("the timed steps" in log.read_text() for log in tmp_path.glob("stderr")):
        time.sleep(0.1)
    del store
    ended = forked.finish(processes, tmp_path)
    assert_one_report(json.loads(ended["stdout"]) | ended, None, "The launcher is gone")
    assert ended["exits"] == [1, 1]


def as_nodes_of_one_rank():
    os.environ["LOCAL_RANK"], watchdog.REPORT_SECONDS = "0", 3
    return forked.script("--stall-timeout 3 --kernels sample_kernels:head_freezes")()


def test_a_frozen_head_node_does_not_hold_the_others(tmp_path):
    ended = forked.finish(forked.start(2, tmp_path, as_nodes_of_one_rank, store_in_rank_0=True)[0], tmp_path, 60)
    assert ended["exits"] == [None, 1]
    assert_one_report(json.loads(ended["stdout"]) | ended, None, "The head node is frozen")


def with_lengths_that_differ():
    return forked.script(f"--seq-length {32 + int(os.environ['RANK'])}")()


def test_ranks_with_other_flags_are_refused(tmp_path):
    processes, _store = forked.start(2, tmp_path, with_lengths_that_differ)
    ended = forked.finish(processes, tmp_path)
    assert 2 in ended["exits"]
    assert "--seq-length is 32 on rank 0 and 33 on rank 1" in json.loads(ended["stdout"])["error"]
