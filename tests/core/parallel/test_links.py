"""The link probe and its warning. The byte count is held to real collectives in test_sharding.py."""

import functools
import json
import time
from types import SimpleNamespace

import forked
import pytest
import torch
from harness import Collectives, codes, options_for
from reference import small_config

from peftbench.core.derived import shard_count
from peftbench.core.environment import new_report
from peftbench.core.model.build import build_meta_model
from peftbench.core.model.config import load_config
from peftbench.core.model.structure import weight_groups
from peftbench.core.parallel.link_advice import judge_links
from peftbench.core.parallel.links import describe_wiring
from peftbench.core.parallel.traffic import bytes_sent, count_traffic
from peftbench.core.text import size_text

SLOW = 2e6  # Bytes of a whole buffer a second.


def on_a_slow_link(function):
    with Collectives(lambda size: time.sleep(size / SLOW)):
        return function()


def slowed(folder, flags):
    folder.mkdir()
    processes, _store = forked.start(2, folder, functools.partial(on_a_slow_link, forked.script(flags)))
    ended = forked.finish(processes, folder)
    return json.loads(ended["stdout"]) | ended


def test_a_slow_link_is_measured_and_blamed_and_its_remedy_works(tmp_path):
    small_config("llama", intermediate_size=1024).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --lora-rank 2 --lora-targets q_proj --max-steps 3"
    result = slowed(tmp_path / "sharded", job)
    link, gather = result["link"], result["link"]["collectives"]["all_gather"]
    assert gather["probe_bytes"] == gather["model_bytes"] == 4 * (3 * 1024 * 64 + 3 * 64 * 64 + 2 * 64 + 2 * 2 * 64)
    assert SLOW / 4 < gather["bus_bytes_per_second"] <= SLOW / 2  # Of two ranks, each sends half.
    assert link["share_of_step"] == pytest.approx(link["seconds_per_step"] / result["steps"][2]["seconds"])
    assert (link["nodes"], link["interconnect"], link["peer_access"]) == (1, None, None)
    assert [rank["tokens"] for rank in link["ranks"]] == [32, 32]
    message = next(warning["message"] for warning in result["warnings"] if warning["code"] == "link_bound")
    for words in (
        size_text(link["bytes_per_step"]),
        "GB/s",
        "--strategy ddp",
        "--no-reshard-after-forward",
        "--mbs 2",
    ):
        assert words in message
    assert "--grad-acc-steps" not in message  # Each micro-batch gathers again.
    assert "rank spread" in result["stderr"]
    cured = slowed(tmp_path / "kept", f"{job} --no-reshard-after-forward --grad-acc-steps 8")
    assert "link_bound" not in codes(cured)
    assert cured["link"]["bytes_per_step"] < link["bytes_per_step"] / 100


def judged(flags, spare_gib, nodes=1, seconds=9.0, fast_extras=()):
    """The judgement of a 10 s step of the 13B model, with 5 GiB of activations."""
    options = options_for(f"--model lmsys/vicuna-13b-v1.5 --dtype bfloat16 --fixed-num-hidden-layers 16 {flags}")
    groups, report = weight_groups(build_meta_model(load_config(options)[0], options)), new_report(options)
    weights = sum(weight.nbytes for group in groups for weight in group) // shard_count(options)  # 10.1 GiB in all.
    ranks = [
        {"seconds": 10, "tokens": n, "matmul_flops_per_second": 1, "spare_bytes": spare_gib * 2**30} for n in (3, 4)
    ]
    link = {"nodes": nodes, "interconnect": "PCIe", "peer_access": False, "collectives": {}, "ranks": ranks}
    link |= {"seconds_per_step": seconds, "bytes_per_step": bytes_sent(count_traffic(groups, options))}
    parts = {"weights_bytes": weights, "gradients_bytes": 0, "optimizer_bytes": 0}
    report.result.update(link=link, throughput={"step_median_seconds": 10.0}, fast_extras=fast_extras)
    report.result["memory"] = {"peak_allocated_bytes": weights + 5 * 2**30, "by_component": parts}
    judge_links(groups, options, report)
    assert (link["share_of_step"], link["spread"]["tokens"]) == (seconds / 10, 0.25)
    return "".join(warning["message"] for warning in report.result["warnings"])


@pytest.mark.parametrize(
    ("flags", "spare_gib", "nodes", "fit", "too_large"),
    [
        ("--devices 4", 20, 1, ["--strategy", "--no-reshard-after-forward", "--mbs", "--keep-gathered"], []),
        ("--devices 4", 9.5, 1, ["--strategy", "--mbs", "--keep-gathered"], ["--no-reshard-after-forward"]),
        ("--devices 4", 1, 1, [], ["--strategy", "--no-reshard-after-forward", "--mbs"]),
        ("--devices 4 --strategy ddp", 0, 1, ["--grad-acc-steps"], ["--mbs"]),
        ("--devices 16", 2, 2, ["--shard-size"], ["--strategy", "--no-reshard-after-forward", "--mbs"]),
    ],
)
def test_only_remedies_that_fit_are_offered(flags, spare_gib, nodes, fit, too_large):
    message = judged(flags, spare_gib, nodes)
    offered, _, refused = message.partition("Too large")
    assert [[word for word in part.split() if word[:2] == "--"] for part in (offered, refused)] == [fit, too_large]
    assert "PCIe, no peer access" in message


def test_blocks_that_fast_kept_make_way_for_a_larger_batch_and_the_users_own_do_not():
    job = ("--devices 4 --keep-gathered 8", 4)
    assert "--mbs 2" in judged(*job).partition("Too large")[2]
    assert "--mbs 2" in judged(*job, fast_extras=["keep_gathered"]).partition("Too large")[0]


def test_a_quick_link_gets_no_warning():
    assert judged("--devices 4", 20, seconds=2.0) == ""


TOPOLOGY = """\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tCPU Affinity\tNUMA Affinity\x1b[0m
GPU0\t X \tNV4\tSYS\tPHB\tPIX\t0-15\t0
GPU1\tNV4\t X \tSYS\tSYS\tPIX\t0-15\t0
GPU2\tSYS\tSYS\t X \tNV12\tSYS\t16-31\t1
GPU3\tPHB\tSYS\tNV12\t X \tSYS\t16-31\t1
NIC0\tPIX\tPIX\tSYS\tSYS\t X
"""


@pytest.mark.parametrize(
    ("visible", "topology", "wanted"),
    [
        ("32", TOPOLOGY, {"interconnect": "NVLink", "peer_access": True}),
        ("03", TOPOLOGY, {"interconnect": "PCIe", "peer_access": False}),
        ("012", TOPOLOGY, {"interconnect": "NVLink and PCIe", "peer_access": False}),
        ("01", "Failed to run topology matrix", {"interconnect": None, "peer_access": True}),
        ("1", TOPOLOGY, {"interconnect": None, "peer_access": None}),
    ],
)
def test_the_wiring_is_that_of_the_visible_gpus(visible, topology, wanted, monkeypatch):
    listed = "".join(f"GPU-ab-{index}, {index}\n" for index in range(4))
    monkeypatch.setattr(
        "peftbench.core.parallel.links.nvidia_smi", lambda *arguments: topology if "topo" in arguments else listed
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"ab-{visible[index]}"))
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda i, j: int(visible[i]) // 2 == int(visible[j]) // 2)
    assert describe_wiring(len(visible)) == wanted
