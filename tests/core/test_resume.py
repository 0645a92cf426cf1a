"""--save-dir, --resume and --report-to in whole runs. test_checkpoint.py covers the files."""

import json
import shutil
import signal
import time

import forked
import peft
import pytest
import torch
import transformers
from harness import ROOT, codes, options_for
from reference import ROWS, padded, small_config, write_checkpoint

import benchmark_peft
import peftbench.core.prepare
from peftbench.addons import checkpoint
from peftbench.core.run import main
from peftbench.core.steps import update


def losses(*results):
    return [step["loss"] for result in results for step in result["steps"]]


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-dropout 0.2 --var-seq-length",
        "--method full --packing --mbs 2",
        "--method qlora --no-reshard-after-forward --loss chunked --packing --dataset ROWS",
    ],
)
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(flags, llama, rows_file, tmp_path, bench):
    job = f"--model {llama} --lr 1e-2 {flags.replace('ROWS', str(rows_file))}"
    unbroken, first = (
        bench(f"{job} --max-steps 7"),
        bench(f"{job} --max-steps 3 --save-dir {tmp_path}/a --save-every 2"),
    )
    second = bench(f"{job} --max-steps 7 --resume {tmp_path}/a --save-dir {tmp_path}/a")
    assert losses(first, second) == losses(unbroken)
    assert [(step["step"], step["warmup"]) for step in second["steps"]] == [
        (3, True),
        (4, True),
        (5, False),
        (6, False),
    ]
    assert first["saved"] + second["saved"] == [f"{tmp_path}/a/step-{step}" for step in (2, 3, 7)]
    assert (second["resumed_from"], "data_changed" in codes(second)) == (first["saved"][-1], False)


def test_the_released_measure_resumes_with_data_that_its_caller_loaded(tmp_path, bench):
    unbroken = bench("--lr 1e-2 --max-steps 6")
    bench(f"--lr 1e-2 --max-steps 3 --save-dir {tmp_path}/a")
    options = options_for(f"--lr 1e-2 --max-steps 6 --resume {tmp_path}/a")
    report = benchmark_peft.new_report(options)
    world = benchmark_peft.join_world(options)
    plan, _, _ = benchmark_peft.prepare(options, world, report)
    data = benchmark_peft.load_data(plan.config, options, report, 3, 3)
    benchmark_peft.measure(benchmark_peft.build_trainer(plan, world), data, world, report)
    assert losses(report.result) == losses(unbroken)[3:]


def test_two_ranks_save_an_adapter_that_peft_opens_and_one_rank_resumes(llama, rows_file, tmp_path, bench):
    job = f"--model {llama} --load-weights --dataset {rows_file} --lr 1e-2 --max-steps 5"
    two = forked.run(2, tmp_path, f"{job} --mbs 4 --no-reshard-after-forward --save-dir {tmp_path}/a --save-every 2")
    one = bench(f"{job} --mbs 8 --resume {tmp_path}/a/step-2")
    assert losses(one) == pytest.approx(losses(two)[2:], 1e-4)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a/step-4")
    assert model(**padded(ROWS)).loss.item() == pytest.approx(losses(two)[4], 1e-4)
    assert losses(two)[4] < 0.9 * losses(two)[0]


def test_another_global_batch_goes_on_at_the_next_row(rows_file, tmp_path, bench):
    job = f"--dataset {rows_file} --skip-iters 0"
    bench(f"{job} --max-steps 3 --save-dir {tmp_path}/a")
    result = bench(f"{job} --max-steps 5 --mbs 2 --resume {tmp_path}/a")
    assert [step["tokens"] for step in result["steps"]] == [len(ROWS[3] + ROWS[4]), len(ROWS[5] + ROWS[6])]
    assert "data_changed" in codes(bench(f"--max-steps 9 --resume {tmp_path}/a"))
    (tmp_path / rows_file.name).write_text('{"input_ids": [1, 2, 3]}')
    assert "began with other tokens" in bench(f"--dataset {tmp_path / rows_file.name} --resume {tmp_path}/a")["stderr"]


def test_a_resumed_run_can_be_checked_and_repeated(tmp_path, bench):
    bench(f"--save-dir {tmp_path}/a")
    result = bench(f"--max-steps 7 --mbs 2 --check --save-dir {tmp_path}/a --resume {tmp_path}/a")
    assert (result["exit"], result["check"]["passed"]) == (0, True)
    assert losses(bench(result["command"].partition(".py")[2])) == losses(result)


def test_a_failed_save_keeps_the_figures(tmp_path, bench, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoint.state, "commit", full_disk)
    result = bench(f"--max-steps 9 --save-dir {tmp_path}/a --save-every 4")
    assert (result["exit"], len(result["steps"]), "No space left" in result["error"]) == (2, 4, True)
    assert result["throughput"]["tokens_per_second_per_gpu"] > 0


def test_a_save_in_the_warm_up_keeps_the_peak_of_the_set_up(tmp_path, bench, monkeypatch):
    peak = [2**40]
    monkeypatch.setattr("peftbench.core.measure.host_peak_bytes", lambda: peak[-1])
    monkeypatch.setattr("peftbench.core.saving.forget_peaks", lambda *_, **__: peak.append(1))
    assert bench(f"--save-dir {tmp_path}/a --save-every 1")["memory"]["host_peak_bytes"] == 2**40


def test_saving_is_outside_the_timing(tmp_path, bench, monkeypatch):
    clock, save, ahead = time.perf_counter, checkpoint.save, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(ahead))
    monkeypatch.setattr(checkpoint, "save", lambda *args: ahead.append(1000) or save(*args))
    result = bench(f"--max-steps 6 --save-dir {tmp_path}/a --save-every 1")
    assert result["timing"]["save_seconds"] > 6000
    assert sum(step["seconds"] for step in result["steps"]) + result["timing"]["timed_wall_seconds"] < 1000


def test_ctrl_c_ends_the_step_and_saves_it(tmp_path, bench, monkeypatch):
    job, calls = "--lr 1e-2 --max-steps 8", []

    def pressed_in_the_fourth(*args):
        calls.append(1)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return update(*args)

    monkeypatch.setattr("peftbench.core.steps.update", pressed_in_the_fourth)
    first = bench(f"{job} --save-dir {tmp_path}/a")
    assert (first["exit"], first["saved"]) == (130, [f"{tmp_path}/a/step-4"])
    assert losses(first, bench(f"{job} --resume {tmp_path}/a")) == losses(bench(job))


def test_sigterm_saves_the_step_and_the_result_before_it_ends_one_rank(tmp_path):
    result = forked.run(1, tmp_path, f"--kernels sample_kernels:preempted --save-dir {tmp_path}/a")
    assert (result["exits"], result["status"], result["saved"]) == ([-15], "interrupted", [f"{tmp_path}/a/step-4"])


def test_a_second_run_in_a_save_dir_is_refused_at_its_start(tmp_path, bench, monkeypatch):
    """The first has saved nothing yet when the second starts."""
    build = peftbench.core.prepare.build_trainer
    second = []

    def build_beside_a_second_run(*arguments):
        second.append(forked.run(1, tmp_path, f"--max-steps 4 --seed 1 --save-dir {tmp_path}/a"))
        return build(*arguments)

    monkeypatch.setattr(peftbench.core.prepare, "build_trainer", build_beside_a_second_run)
    assert bench(f"--save-dir {tmp_path}/a")["exit"] == 0
    assert (second[0]["exits"], second[0]["steps"], "Another run is saving" in second[0]["error"]) == ([2], [], True)
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["step-4"]


def test_one_command_starts_a_job_goes_on_with_it_and_finds_it_done(tmp_path, bench):
    job = f"--lr 1e-2 --max-steps 9 --save-dir {tmp_path}/a --resume {tmp_path}/./a/"
    (tmp_path / "a/step-2.partial").mkdir(parents=True)
    first = bench(f"{job} --kernels sample_kernels:ctrl_c")
    assert (first["exit"], first["resumed_from"], "starts afresh" in first["stderr"]) == (130, None, True)
    assert "--resume" not in first["command"]
    second = bench(job)
    assert losses(first, second) == losses(bench("--lr 1e-2 --max-steps 9"))
    done = bench(job)
    assert (done["exit"], done["steps"], "nothing_timed" in codes(done)) == (0, [], True)

    (tmp_path / "kept.json").write_text(json.dumps(second))
    assert main(f"--device cpu --seq-length 32 {job} --output {tmp_path}/kept.json".split()) == 0
    assert json.loads((tmp_path / "kept.json").read_text()) == second


def test_only_an_empty_save_dir_starts_afresh(tmp_path, bench):
    (tmp_path / "a/step-2").mkdir(parents=True)
    for resumed, saved in ("aa", "bc"):
        result = bench(f"--resume {tmp_path / resumed} --save-dir {tmp_path / saved}")
        assert (result["exit"], "No complete checkpoint" in result["error"]) == (2, True)


def test_another_learning_rate_and_saving_random_training_get_warnings(tmp_path, bench):
    assert "saving_random" in codes(bench(f"--lr 1e-3 --save-dir {tmp_path}/a"))
    job = f"--max-steps 7 --resume {tmp_path}/a"
    assert ("training_changed" in codes(bench(f"{job} --lr 1e-3")), "--lr was 0.001" in bench(job)["stdout"]) == (0, 1)
    assert "--resume" in bench(f"--model {tmp_path}/a/step-4")["error"]


def test_what_differs_from_the_saved_run_is_refused(llama, tmp_path, bench):
    twin = write_checkpoint(tmp_path / "twin", "llama", initializer_range=0.1)
    job = f"--model {llama} --load-weights --resume {tmp_path}/a --max-steps 8"
    bench(f"--model {llama} --load-weights --save-dir {tmp_path}/a")
    merged = transformers.AutoModelForCausalLM.from_pretrained(llama)
    for block in merged.model.layers:
        block.self_attn.v_proj.weight.data += 1e-3
    merged.save_pretrained(tmp_path / "merged")
    small_config("llama", hidden_act="gelu").save_pretrained(shutil.copytree(llama, tmp_path / "gelu"))
    for flags, words in {
        f"--model {twin}": "the base model's weights",
        f"--model {tmp_path}/merged": "the base model's weights",
        f"--model {tmp_path}/gelu": "hidden_act",
        "--fixed-num-hidden-layers 1": "base parameters",
        "--lora-rank 8": "--lora-rank 16",
        "--lora-alpha 8": "--lora-alpha 32",
        "--lora-targets q_proj": "--lora-targets",
        "--method qlora": "--method",
        "--max-steps 4": "Raise --max-steps",
        f"--resume {twin}": "No complete checkpoint",
    }.items():
        result = bench(f"{job} {flags}")
        assert (result["exit"], result["steps"], words in result["error"]) == (2, [], True), flags
    assert "already holds step-4" in bench(f"--save-dir {tmp_path}/a")["error"]
    last = bench(f"{job} --max-steps 5")
    assert (last["exit"], len(last["steps"]), "nothing_timed" in codes(last)) == (0, 1, True)


def test_a_run_saved_in_format_1_resumes(tmp_path, bench):
    sample = shutil.copytree(ROOT / "tests/formats/run-1", tmp_path / "run")
    wanted = json.loads((sample / "unbroken.json").read_text())
    result = bench(f"--model {sample}/model --resume {sample} {wanted['flags']} --dataset {sample}/rows.jsonl")
    assert losses(result) == pytest.approx(wanted["losses"][2:], 1e-4)
    assert "data_changed" not in codes(result)


def test_a_full_fine_tune_of_experts_opens_in_transformers(rows_file, tmp_path, bench):
    folder = write_checkpoint(tmp_path / "model", "mixtral", num_local_experts=4)
    job = f"--model {folder} --load-weights --method full --dataset {rows_file} --mbs 8 --lr 1e-3 --strategy fsdp2"
    result = bench(f"{job} --save-dir {tmp_path}/a --save-every 3")
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a/step-3")(**padded(ROWS)).loss
    assert loss.item() == pytest.approx(losses(result)[3], 1e-4)


def test_a_tracker_gets_the_steps_and_its_failure_loses_no_result(tmp_path, bench):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = bench(f"--report-to TensorBoard --save-dir {tmp_path}/a")
    logged = events.EventAccumulator(f"{tmp_path}/a/tensorboard").Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx(losses(result))
    (tmp_path / "b").mkdir()
    (tmp_path / "b/tensorboard").touch()
    result = bench(f"--report-to tensorboard --save-dir {tmp_path}/b")
    assert (result["exit"], result["status"], "Cannot report to tensorboard" in result["stderr"]) == (1, "ok", True)


def test_a_requeue_that_ends_with_no_figures_keeps_the_earlier_ones(tmp_path):
    job = f"--save-dir {tmp_path} --resume {tmp_path} --output {tmp_path / 'kept.json'}"
    flags = f"--model tiny --device cpu --seq-length 32 {job}".split()
    assert main([*flags, "--max-steps", "4"]) == 0
    first = (tmp_path / "kept.json").read_text()
    assert main([*flags, "--max-steps", "5"]) == 0  # Only a warm-up step is left.
    assert json.loads((tmp_path / "kept.json").read_text())["throughput"]["tokens_per_second_per_gpu"] is None
    assert (tmp_path / "kept.json.previous").read_text() == first
