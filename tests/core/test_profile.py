"""--profile and --nvtx. The splits are held to traces whose answers are known, and to a count of their moments."""

import contextlib
import json
import sys
from collections import Counter
from pathlib import Path

import forked
import pytest
import torch
from harness import codes
from hypothesis import given
from hypothesis import strategies as st
from saving_steps import files_limited_to

from peftbench.addons import trace_summary
from peftbench.addons.trace_summary import timeline
from peftbench.core.command_line import parse_options
from peftbench.core.derived import why_no_graph
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.options import altered
from peftbench.core.parallel.world import join_world
from peftbench.core.prepare import require_tools
from peftbench.core.resolve import resolve_options
from peftbench.core.run import run


def test_profiling_leaves_the_run_as_it_was_and_its_shares_add_up(bench, tmp_path):
    job = "--grad-acc-steps 2 --lr 1e-2"
    plain, result = bench(job), bench(f"{job} --profile {tmp_path}/new/folder")
    assert [step["loss"] for step in result["steps"]] == [step["loss"] for step in plain["steps"]]
    assert (plain["profile"], result["command"]) == (None, plain["command"])
    profile = result["profile"]
    for parts in (profile["phases"], profile["device"]):
        assert sum(parts.values()) == pytest.approx(profile["step_seconds"])
    assert [key for key, seconds in (profile["phases"] | profile["device"]).items() if seconds <= 0] == [
        "communication_exposed_seconds"
    ]
    assert "  by phase    data" in result["stdout"]
    files = profile["ranks"][0]["files"]
    with open(files["trace"]) as trace, open(files["operators"]) as operators:
        names = Counter(event["name"] for event in json.load(trace)["traceEvents"])
        assert "aten::mm" in operators.read()
    assert [names[f"peftbench {phase}"] for phase in timeline.PHASES] == [4, 8, 8, 4]


def test_each_rank_has_its_files_and_the_split_is_their_mean(tmp_path):
    profile = forked.run(2, tmp_path, f"--max-steps 3 --profile {tmp_path}/profile")["profile"]
    assert sorted(path.name for path in tmp_path.glob("profile/*.json")) == ["rank-0.trace.json", "rank-1.trace.json"]
    first, second = (rank["device"]["communication_exposed_seconds"] for rank in profile["ranks"])
    assert 0 < min(first, second) < max(first, second)
    assert profile["device"]["communication_exposed_seconds"] == pytest.approx((first + second) / 2)


def test_a_folder_that_cannot_be_made_is_refused_before_any_step(bench, tmp_path):
    (tmp_path / "file").touch()
    result = bench(f"--profile {tmp_path}/file/folder")
    assert (result["exit"], result["steps"], "--profile" in result["error"]) == (2, [], True)


def test_a_failure_while_profiling_keeps_the_figures(bench, tmp_path):
    (tmp_path / "rank-0.operators.txt").mkdir()
    result = bench(f"--profile {tmp_path}")
    assert (result["exit"], "Is a directory" in result["error"]) == (2, True)
    assert result["throughput"]["tokens_per_second_per_gpu"] > 0


def test_a_disk_that_fills_with_the_trace_is_named_and_gets_its_room_back(bench, tmp_path):
    with files_limited_to(100_000):
        result = bench(f"--profile {tmp_path}/p")
    assert (result["exit"], "Traceback" in result["stderr"]) == (2, False)
    assert f"Cannot write to --profile {tmp_path}/p: File too large" in result["error"]
    assert result["throughput"]["tokens_per_second_per_gpu"] > 0
    assert list((tmp_path / "p").iterdir()) == []
    still_open = [path for path in Path("/proc/self/fd").iterdir() if f"{tmp_path}/p/" in str(path.resolve())]
    assert sum(path.stat().st_size for path in still_open) == 0


def test_a_disk_that_is_full_already_is_refused_before_the_steps(tmp_path):
    options = resolve_options(parse_options(["--device=cpu", f"--profile={tmp_path}"]))
    with pytest.raises(InputError, match="File too large"), files_limited_to(0):
        require_tools(options, join_world(options))


def test_a_lone_copy_keeps_the_raw_files_and_says_what_splits_them(bench, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peftbench.addons.trace_summary", None)
    result = bench(f"--profile {tmp_path} --forward-only")
    assert (result["exit"], "profile_not_split" in codes(result)) == (0, True)
    assert (tmp_path / "rank-0.trace.json").stat().st_size > 0


def test_nvtx_marks_every_step_and_brackets_only_the_timed_ones(monkeypatch):
    seen = []

    @contextlib.contextmanager
    def note(name="capture"):
        seen.append(name)
        yield
        seen.extend(["end of capture"] * (name == "capture"))

    monkeypatch.setattr(torch.cuda.nvtx, "range", note)
    monkeypatch.setattr(torch.cuda.profiler, "profile", note)
    options = altered(
        resolve_options(parse_options(["--device", "cpu", "--max-steps", "3", "--skip-iters", "1"])), nvtx=True
    )
    run(options, join_world(options), new_report(options), 0.0)
    first, second, third = ([f"step {n}", *timeline.PHASES] for n in range(3))
    assert seen == [*first, "capture", *second, *third, "end of capture"]


def gpu_trace(path, phases=timeline.PHASES, kernels=True):
    """Steps of 1000 us on the GPU, for which the host needs 40."""
    work = {
        "forward": [
            ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 0, 200),
            ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop", 200, 100),
        ],
        "backward": [
            ("triton_poi_fused__scaled_dot_product_cudnn_attention_mm_3", 350, 250),
            ("ncclDevKernel_AllGather_RING_LL", 500, 400),
        ],
        "optimizer": [("void at::native::multi_tensor_apply_kernel", 900, 100)],
    }
    events = []

    def add(category, name, start, length, **more):
        events.append({"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "tid": 1, "args": more})

    for step in range(3):
        add("user_annotation", f"peftbench step {step}", 40 * step, 40)
        add("gpu_user_annotation", f"peftbench step {step}", 100 + 1000 * step, 1000)
        for place, phase in enumerate(timeline.PHASES):
            if phase in phases:
                add("user_annotation", f"peftbench {phase}", 40 * step + 10 * place, 9)
            for name, start, length in work.get(phase, ()) if kernels else ():
                add("cuda_runtime", "cudaLaunchKernel", 40 * step + 10 * place + 1, 1, correlation=len(events))
                add("kernel", name, 100 + 1000 * step + start, length, correlation=len(events) - 1)
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def in_microseconds(parts):
    return [round(seconds * 1e6, 6) for seconds in parts.values()]


def test_a_gpus_time_goes_to_the_phase_that_launched_it(tmp_path):
    found = trace_summary.split(gpu_trace(tmp_path / "trace"), on_gpu=True)
    assert in_microseconds(found["phases"]) == [0, 300, 600, 100]
    assert in_microseconds(found["device"]) == [200, 100, 300, 350, 50]
    assert (found["step_seconds"], found["communication_hidden_seconds"]) == pytest.approx((1000e-6, 100e-6))


def test_a_replayed_graph_has_kinds_of_work_but_no_phases(tmp_path):
    found = trace_summary.split(gpu_trace(tmp_path / "trace", phases=["data"]), on_gpu=True)
    assert (found["phases"], in_microseconds(found["device"])) == (None, [200, 100, 300, 350, 50])


def test_a_gpu_trace_with_no_kernels_is_not_called_idle(tmp_path):
    with pytest.raises(ValueError, match="no GPU kernels"):
        trace_summary.split(gpu_trace(tmp_path / "trace", kernels=False), on_gpu=True)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12), st.sampled_from([*timeline.WORK, "communication"]))))
def test_overlapping_work_is_counted_once(pieces):
    wanted = Counter()
    for moment in range(5, 35):
        kinds = {kind for start, length, kind in pieces if start <= moment < start + length}
        busy = [kind for kind in ("attention", "matmul", "other") if kind in kinds]
        wanted[busy[0] if busy else "communication_exposed" if kinds else "idle"] += 1
        wanted["communication_hidden"] += bool(busy) and "communication" in kinds
    found = timeline.by_kind([timeline.Span(start, start + length, kind) for start, length, kind in pieces], 5, 35)
    assert Counter(found) == wanted


@pytest.mark.parametrize(
    ("flags", "shares", "unprofiled", "wanted"),
    [
        ("", {"idle": 0.6}, 1, ["--cuda-graphs"]),
        ("", {"idle": 0.6}, 0.45, []),
        ("--var-seq-length", {"idle": 0.6}, 1, ["Try a larger --mbs"]),
        ("", {"other": 0.3}, 1, ["--fast"]),
        ("--kernels fused", {"other": 0.3, "matmul": 0.7}, 1, ["--fp8"]),
        ("--devices 4", {"communication_exposed": 0.3}, 1, ["--no-reshard-after-forward"]),
        ("--devices 4 --strategy ddp", {"communication_exposed": 0.3}, 1, ["Try a larger --mbs, then more"]),
    ],
)
def test_a_hint_names_a_flag_that_the_run_can_take(flags, shares, unprofiled, wanted):
    options = resolve_options(parse_options(flags.split()), any_gpu=True)
    device = {f"{kind}_seconds": share for kind, share in ({"idle": 0} | shares).items()}
    rank = {"step_seconds": 1, "phases": None, "device": device, "communication_hidden_seconds": 0}
    found = trace_summary.summarise([rank, rank], unprofiled, options, not why_no_graph(options))["hints"]
    assert all(words in hint["message"] for words, hint in zip(wanted, found, strict=True))


@pytest.mark.parametrize(("data_wait", "parts"), [(0.2, ["data"]), (0.01, [])])
def test_a_wait_for_batches_that_only_the_profiler_causes_gets_no_hint(data_wait, parts):
    rank = {"step_seconds": 1, "phases": {"data_seconds": 0.2}, "device": {"idle_seconds": 0}}
    found = trace_summary.summarise(
        [rank | {"communication_hidden_seconds": 0}], 1, parse_options([]), False, data_wait
    )
    assert [hint["part"] for hint in found["hints"]] == parts


@pytest.mark.gpu
@pytest.mark.parametrize("more", ["", "--fast", "--jit-backend inductor", "--strategy fsdp2 --packing", "--nvtx"])
def test_a_gpus_profile_has_its_kernels_and_a_memory_snapshot(more, bench, tmp_path):
    result = bench(f"--device cuda --seq-length 256 --profile {tmp_path} {more}")
    assert result["exit"] == 0, result["error"]
    assert all(result["profile"]["device"][f"{kind}_seconds"] > 0 for kind in timeline.WORK)
    assert (result["profile"]["phases"] is None) == (more == "--fast")
    assert b"device_traces" in (tmp_path / "rank-0.memory.pickle").read_bytes()
