"""What --fast keeps in spare memory, and what a summary, a plan, a sweep and a comparison make of that."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from harness import meta_model_for, options_for

from peftbench import api
from peftbench.commands import plan, stored
from peftbench.commands.compare import regressions, rows
from peftbench.commands.plan.text import memory_rows
from peftbench.commands.sweep import grid
from peftbench.commands.sweep.search import Point, Recipe
from peftbench.commands.sweep.tuning import Tuner
from peftbench.core import keep_gathered
from peftbench.core.data.batches import Data
from peftbench.core.environment import new_report
from peftbench.core.fast import agree_on_attention, announce_fast
from peftbench.core.flags import as_flags
from peftbench.core.options import FAST_EXTRAS, altered
from peftbench.core.spare_memory import Extras, most_bytes_keeping_attention
from peftbench.core.summary import summary

GIB = 2**30
LLAMA = "--model meta-llama/Llama-3.1-8B"


def test_llama_8b_keeps_attention_where_it_was_measured_to_fit_and_not_at_four_times_the_length():
    job = options_for(f"{LLAMA} --dtype bfloat16 --gradient-checkpointing --seq-length 32768")
    extras = Extras(FAST_EXTRAS, meta_model_for(job))
    assert 34.88 * GIB < most_bytes_keeping_attention(extras.model, job) < 50 * GIB
    assert extras.added_to(job, 79.2 * GIB).keep_attention
    assert not extras.added_to(job, 39.4 * GIB).keep_attention
    assert not extras.added_to(altered(job, seq_length=131072), 79.2 * GIB).keep_attention
    assert not extras.added_to(altered(job, mbs=4), 79.2 * GIB).keep_attention


@pytest.mark.parametrize(
    ("flags", "blocks"),
    [
        ("--seq-length 12288", None),
        ("--seq-length 32768", 19),  # The last, and a fifth of 15.04 and 8 GiB at 260 MiB for each.
        ("--seq-length 32768 --simulate-world-size 8", 19),
        ("--seq-length 8192 --mbs 8", 13),
        ("--seq-length 32768 --fixed-num-hidden-layers 7", None),  # That is over a fifth, but under 3 GiB.
        ("--seq-length 32768 --model Qwen/Qwen3.5-9B", None),  # Only every fourth block has softmax attention.
    ],
)
def test_attentions_output_gets_a_fifth_of_what_the_weights_and_the_blocks_inputs_take(flags, blocks):
    job = options_for(f"{LLAMA} --dtype bfloat16 --gradient-checkpointing {flags}")
    chosen = Extras(FAST_EXTRAS, meta_model_for(job)).added_to(job, 79.2 * GIB)
    assert (chosen.keep_attention, chosen.keep_attention_blocks) == (True, blocks)


@pytest.mark.parametrize(("other", "free", "kept"), [(True, 78, True), (False, 78, False), (True, 40, False)])
def test_attention_is_kept_only_if_every_node_has_chosen_it_and_has_its_card_free(other, free, kept, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, 80 * GIB))
    given = options_for("--gradient-checkpointing")
    chosen = altered(given, keep_attention=True, keep_attention_blocks=1)
    report = new_report(chosen)
    announce_fast(given, chosen, report)
    agree_on_attention(chosen, SimpleNamespace(on_gpu=True, device=0, gather=lambda own: [own, other]), report)
    said = (report.options.keep_attention, "--keep-attention" in report.result["command"])
    assert (*said, bool(report.result["fast_extras"])) == (kept,) * 3


def test_a_plan_judges_the_fit_by_the_lean_job_and_keeps_more_on_a_larger_card():
    pytest.importorskip("triton")
    flags = f"{LLAMA} --fixed-num-hidden-layers 2 --seq-length 8192 --gradient-checkpointing --fast --gpus 4"
    own, job = plan.read_arguments(flags.split())
    assert (job.keep_attention, job.keep_gathered) == (True, "auto")
    planner = plan.planner.make_planner(own, job, {"warnings": []})
    roomy = planner.row(job)
    lean = planner.memory(altered(job, keep_attention=False, keep_gathered=0))
    assert (roomy["keep_gathered"], roomy["keep_attention"]) == (2, True)
    assert roomy["peak_bytes"] > roomy["lean_peak_bytes"] == lean["peak_bytes"]
    assert (roomy["largest_mbs"], roomy["margin_bytes"]) == (lean["largest_mbs"], lean["margin_bytes"])
    assert "keeps attention's output and 2 gathered block(s) in spare" in str(list(memory_rows(roomy)))
    assert planner.memory(planner.keeping_what_fits(job))["peak_bytes"] == roomy["peak_bytes"]
    assert most_bytes_keeping_attention(own.extras.model, job) > planner.memory(job)["peak_bytes"]

    just_enough = planner.memory_bytes - lean["margin_bytes"]
    tight = plan.Planner(**vars(planner) | {"memory_bytes": just_enough}).row(job)
    assert (tight["fits"], tight["keep_gathered"], tight["keep_attention"]) == (True, 0, False)


@pytest.mark.parametrize(
    ("lengths", "widths", "masked", "wanted"),
    [([9, 20], [], False, (20, 20)), ([9, 20], [32], True, (32, 31)), ([32], [32], True, (32, 32))],
)
def test_the_trial_step_is_no_wider_than_the_run_and_is_padded_as_it_is(lengths, widths, masked, wanted):
    data = Data(options_for(""), 256, lengths, None, widths, masked)
    batch = keep_gathered.largest_batch(data, SimpleNamespace(device=SimpleNamespace(type="cpu")))
    assert (batch.input_ids.shape[1], *batch.filled) == wanted


def test_auto_changes_neither_a_resumed_run_nor_the_step_that_its_command_names(llama, tmp_path, bench):
    job = f"--model {llama} --load-weights --strategy fsdp2 --grad-acc-steps 3 --lora-dropout 0.1 --skip-iters 0"
    whole = bench(f"{job} --max-steps 2 --save-every 1 --save-dir {tmp_path / 'whole'}")
    (tmp_path / "whole/step-2").rename(tmp_path / "step-2")
    resumed = bench(f"{job} --max-steps 2 --resume {tmp_path / 'whole'} --keep-gathered auto")
    assert resumed["steps"][0]["loss"] == pytest.approx(whole["steps"][1]["loss"], 1e-6)
    assert f"--resume {tmp_path / 'whole/step-1'}" in resumed["command"]


def test_a_comparison_pairs_runs_of_fast_whatever_they_kept_but_does_not_judge_their_memory(bench, tmp_path):
    with patch("peftbench.core.keep_gathered.RESERVE_BYTES", 0):
        result = bench("--simulate-world-size 2 --keep-gathered auto")
    assert "2 of 2 blocks kept gathered; --keep-gathered 0 gives the lean run" in summary(result)

    def row_of(kept, extras):
        path = tmp_path / f"{kept}-{len(extras)}.json"
        config = result["config"] | {"fast": True, "keep_gathered": kept}
        path.write_text(json.dumps(result | {"config": config, "fast_extras": extras}))
        return rows.rows_of([stored.read_run(path)])[0]

    every, fewer, asked = row_of(2, ["keep_gathered"]), row_of(1, ["keep_gathered"]), row_of(1, [])
    assert every.job == fewer.job != asked.job
    assert regressions.judge_memory(every, fewer, 0.1).status == "undecided"
    assert regressions.judge_memory(fewer, asked, 0.1) is None
    waiting = {"config": every.first.config | {"keep_gathered": "auto"}, "given": {"fast": True}, "command": ""}
    assert rows.job_in(stored.not_run(Path("results/trial.json"), waiting)) == every.job


def test_a_sweep_can_turn_off_what_fast_would_keep():
    values = grid.axes_of({"keep-attention": ["default", "off", "on"]})["keep_attention"]
    trials = [as_flags(grid.tidy({"fast": True, "keep_attention": value})) for value in values]
    assert trials == [["--fast"], ["--fast", "--no-keep-attention"], ["--fast", "--keep-attention"]]
    assert grid.tidy({"keep_attention": False}) == {}


def test_false_from_python_turns_off_what_fast_would_keep():
    keywords = {"fast": True, "keep_attention": False, "packing": False}
    assert api.command_line(keywords, api.RUN_KEYWORDS) == ["--fast", "--no-keep-attention"]


@pytest.mark.parametrize(
    ("budget", "fixed", "wanted"),
    [(40, {}, (0, False)), (None, {}, (0, None)), (40, {"keep_gathered": 3, "keep_attention": True}, (3, True))],
)
def test_the_search_for_the_fastest_keeps_nothing_that_could_break_its_budget(budget, fixed, wanted):
    job = altered(options_for("--simulate-world-size 2"), device="cuda", seq_length=8192)
    tuner = Tuner(SimpleNamespace(memory_budget=budget, global_batch=None), None, fixed, job, 0, None)
    given = grid.tidy(tuner.given(Point(Recipe("fused", "eager", "stock"), True, 1)))
    assert (given["keep_gathered"], given.get("keep_attention")) == wanted
