"""Ranks on nodes that differ: in their networks, their flags and their cards."""

import contextlib
import ctypes
import functools
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path
from unittest.mock import patch

import forked
import pytest
import torch
from harness import built, codes, whole

from peftbench.core.parallel import nodes

NEW_HOSTNAME = 0x04000000
NEW_USER = 0x10000000
NEW_NETWORK = 0x40000000
REFUSED = 77


def unshare(kinds):
    if ctypes.CDLL(None, use_errno=True).unshare(kinds):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def node(rank, head, interface):
    os.environ.pop(nodes.GLOO_INTERFACE, None)
    ip("link set lo up", f"address add 192.0.2.{rank + 1}/24 dev {interface}", f"link set {interface} up")
    place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": head, "MASTER_PORT": 29500}
    os.environ.update({name: str(value) for name, value in place.items()})
    return forked.script("--max-steps 3 --stall-timeout 20")()


def on_two_nodes():
    """Two network namespaces, joined only to each other. As on Ubuntu, each node's name is loopback to itself."""
    head_end, other_end = socket.socketpair()
    try:
        user = os.getuid()
        unshare(NEW_USER | NEW_NETWORK | NEW_HOSTNAME)
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        socket.sethostname("localhost")
        ip("link add head0 type veth peer name other0")
    except (OSError, subprocess.CalledProcessError) as error:
        os.write(2, str(error).encode())
        return REFUSED
    if not (other := os.fork()):
        unshare(NEW_NETWORK)
        other_end.send(b".")
        other_end.recv(1)
        return node(1, "192.0.2.1", "other0")
    other_end.close()
    head_end.recv(1)
    ip(f"link set other0 netns {other}")
    head_end.send(b".")
    return node(0, "localhost", "head0") or os.waitstatus_to_exitcode(os.waitpid(other, 0)[1])


@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_two_nodes_meet_although_their_names_are_loopback(tmp_path):
    ended = forked.finish([forked.spawn({}, tmp_path, on_two_nodes)], tmp_path)
    if ended["exits"] == [REFUSED]:
        pytest.skip(f"this machine refuses network namespaces: {ended['stderr']}")
    assert ended["exits"] == [0], ended["stderr"][-3000:]
    result = json.loads(ended["stdout"])
    assert result["link"]["nodes"] == 2
    assert "--nproc_per_node=1 --rdzv-backend=c10d --rdzv-endpoint=$HEAD_NODE benchmark_peft.py" in result["command"]


@pytest.mark.parametrize(
    ("given", "address", "wanted"), [("mine", "192.0.2.1", "mine"), ("", "192.0.2.1", "found"), ("", None, "")]
)
def test_the_interface_is_chosen_only_between_hosts_and_if_none_is_given(given, address, wanted, monkeypatch):
    monkeypatch.setenv(nodes.GLOO_INTERFACE, given)
    monkeypatch.setattr(nodes, "interface_with", lambda _: "found")
    nodes.choose_gloo_interface([nodes.Introduction("cpu", address)] * 2, 0)
    assert os.environ[nodes.GLOO_INTERFACE] == wanted


def with_more_on_rank_1(flags):
    if os.environ["RANK"] == "0":
        return forked.script("")()
    gpu_checks = dict.fromkeys(("require_gpu_count", "is_before_ampere", "require_capable_gpus"), lambda _: None)
    with patch.multiple("peftbench.core.resolve", **gpu_checks), patch.object(torch.cuda, "set_device"):
        return forked.script(flags)()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--resume {}", "--resume is None on rank 0"),
        ("--save-dir {}", "--save-dir is None on rank 0"),
        ("--device cuda", "--device is cpu on rank 0 and cuda on rank 1"),
    ],
)
def test_flags_are_compared_before_any_collective_that_depends_on_them(flags, words, tmp_path):
    processes, _store = forked.start(2, tmp_path, functools.partial(with_more_on_rank_1, flags.format(tmp_path / "a")))
    ended = forked.finish(processes, tmp_path)
    assert words in json.loads(ended["stdout"])["error"]
    assert (2 in ended["exits"], "Traceback" in ended["stderr"], (tmp_path / "a").exists()) == (True, False, False)


@contextlib.contextmanager
def another_card(is_other, name="Other card"):
    """It draws the negatives of the usual numbers."""

    def negated(draw):
        return lambda *arguments, **settings: draw(*arguments, **settings).neg_()

    with contextlib.ExitStack() as stack:
        if is_other:
            for draw in ("normal_", "uniform_"):
                stack.enter_context(patch.object(torch.Tensor, draw, negated(getattr(torch.Tensor, draw))))
        if is_other and name:
            stack.enter_context(patch("peftbench.core.parallel.replicas.device_name", lambda _: name))
        yield


def first_weights(flags, world=None):
    """`whole` also holds the replicas of a sharded weight to each other."""
    with another_card(world and world.rank, name=None), built(flags, world) as (trainer, _, world):
        return world.gather({name: whole(weight) for name, weight in trainer.model.named_parameters()})


def test_every_replica_starts_from_the_draws_of_rank_0(llama, tmp_path):
    jobs = {
        "--strategy ddp": "",
        "--shard-size 1": "--method full",
        "--strategy fsdp2": "",
        "--strategy ddp --mbs 2": f"--model {llama} --load-weights",
    }
    cases = {layout: (first_weights, f"{job} {layout}") for layout, job in jobs.items()}
    for layout, ranks in forked.on_ranks(2, tmp_path, cases).items():
        torch.testing.assert_close(ranks, 2 * first_weights(jobs[layout]), rtol=0, atol=0)


def on_mixed_cards(flags):
    with another_card(os.environ["RANK"] == "1"):
        return forked.script(flags)()


def test_mixed_cards_get_a_warning_and_pass_the_check(tmp_path):
    job = functools.partial(on_mixed_cards, "--strategy fsdp2 --max-steps 3 --check")
    processes, _store = forked.start(2, tmp_path, job)
    ended = forked.finish(processes, tmp_path)
    assert (ended["exits"], "mixed_devices" in codes(json.loads(ended["stdout"]))) == ([0, 0], True)
    assert "Other card (first on rank 1)" in ended["stderr"]
