import itertools
import time
from types import SimpleNamespace

import pytest
import torch
from harness import built, codes, first_step, options_for
from reference import ROWS, assert_matches_stock, padded, stock_model

from peftbench.core.measure import stretches
from peftbench.core.steps import forward_backward
from peftbench.core.warmup import warm_lengths


@pytest.mark.parametrize("flags", ["--mbs 1 --grad-acc-steps 8", "--mbs 2 --grad-acc-steps 4 --var-seq-length"])
def test_accumulation_equals_one_large_batch_of_unequal_rows(flags, llama, rows_file):
    assert_matches_stock(first_step(f"--model {llama} --load-weights --dataset {rows_file} {flags}"), llama)


def test_a_whole_run_follows_a_plain_training_loop(llama, rows_file, bench):
    job = f"--model {llama} --load-weights --dataset {rows_file} --mbs 2 --grad-acc-steps 2 --lr 1e-2 --max-steps 5"
    with built(job, nonzero_adapters=False) as (trainer, _, _):
        model = stock_model(llama, trainer.trainable())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    steps = bench(job)["steps"]
    assert len(steps) == 5
    for number, step in enumerate(steps):
        loss = model(**padded(ROWS[4 * (number % 2) :][:4])).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-3)


@pytest.mark.parametrize("loss", ["stock", "chunked"])
def test_forward_only_trains_nothing(loss, llama, rows_file, bench):
    result = bench(f"--model {llama} --load-weights --dataset {rows_file} --mbs 8 --lr 1 --forward-only --loss {loss}")
    wanted = stock_model(llama)(**padded(ROWS)).loss.item()
    assert [step["loss"] for step in result["steps"]] == pytest.approx([wanted] * 4, 1e-5)
    assert {step["grad_norm"] for step in result["steps"]} == {None}
    parts = result["memory"]["by_component"]
    assert (parts["gradients_bytes"], parts["optimizer_bytes"]) == (0, 0)


def test_the_clock_covers_every_micro_batch_and_leaves_out_warm_up(bench, monkeypatch):
    """A clock that only the work moves: a pass takes 1 s, or 100 s while warming up."""
    now, passes, real = [1.0], [], forward_backward

    def slow_pass(*args):
        passes.append(1)
        now[0] += 100 if len(passes) <= 6 else 1
        return real(*args)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr("peftbench.core.steps.forward_backward", slow_pass)
    result = bench("--mbs 2 --grad-acc-steps 3 --max-steps 12")
    assert [(step["seconds"], step["warmup"]) for step in result["steps"]] == [(300, True)] * 2 + [(3, False)] * 10
    speed = result["throughput"]
    assert speed["tokens_per_second_per_gpu"] == speed["ci95_low"] == speed["ci95_high"] == 64
    assert (speed["step_median_seconds"], result["timing"]["timed_wall_seconds"], codes(result)) == (3, 30, [])


@pytest.mark.parametrize(
    ("flags", "first_step", "wanted"),
    [
        ("--max-steps 5", 0, [(0, 2, False, False), (2, 5, True, False)]),
        ("--max-steps 5 --skip-iters 0 --save-dir a", 0, [(0, 5, True, True)]),
        ("--max-steps 5 --save-dir a", 4, [(4, 5, False, True)]),
        (
            "--max-steps 8 --save-dir a --save-every 3",
            2,
            [(2, 3, False, True), (3, 4, False, False), (4, 6, True, True)],
        ),
        ("--max-steps 100000000 --save-dir a --save-every 1", 0, [(n, n + 1, n == 2, True) for n in range(3)]),
    ],
)
def test_stretches_end_at_the_warm_up_and_at_each_save_and_come_one_at_a_time(flags, first_step, wanted):
    planned = stretches(options_for(flags), first_step)
    found = [(one.numbers.start, one.numbers.stop, one.timed, one.then_save) for one in itertools.islice(planned, 3)]
    assert (found, iter(planned) is planned) == (wanted, True)


def test_clocks_that_disagree_are_reported(bench, monkeypatch):
    monkeypatch.setattr("peftbench.core.steps.mark", lambda _: time.perf_counter() * 100)
    assert "clocks_disagree" in codes(bench("--max-steps 10"))


def test_one_slow_step_is_named(bench):
    result = bench("--max-steps 8 --kernels sample_kernels:one_slow_step")
    assert codes(result) == ["unsteady_steps"]
    assert "slowest: step 3" in result["stdout"]


def test_a_loss_that_is_not_finite_is_reported_in_strict_json(bench):
    result = bench("--kernels sample_kernels:not_finite")
    assert "loss_not_finite" in codes(result)
    assert result["steps"][0]["loss"] is None


def test_ctrl_c_keeps_the_steps_done_so_far(bench):
    result = bench("--max-steps 50 --kernels sample_kernels:ctrl_c")
    assert (result["exit"], result["status"], len(result["steps"])) == (130, "interrupted", 5)
    seconds = sum(step["seconds"] for step in result["steps"][2:])
    assert result["throughput"]["tokens_per_second_per_gpu"] == pytest.approx(3 * 32 / seconds)
    assert "Interrupted after 5 steps" in result["stdout"]


def test_out_of_memory_gives_status_3_and_what_to_try(bench):
    result = bench("--kernels sample_kernels:out_of_memory")
    assert (result["exit"], result["status"]) == (3, "oom")
    assert "Try --loss chunked, then --gradient-checkpointing" in result["error"]
    assert "--loss chunked" not in bench("--kernels sample_kernels:out_of_memory --loss chunked")["error"]


def test_weights_that_cannot_fit_are_refused_before_they_are_made(bench, monkeypatch):
    monkeypatch.setattr("peftbench.core.memory.free_bytes", lambda _: 2**30)
    result = bench("--model meta-llama/Llama-3.2-1B")
    assert (result["exit"], result["status"]) == (3, "oom")
    assert "the weights take 4.65 GiB" in result["error"]


@pytest.mark.parametrize("rank", [0, 1])
def test_the_length_warm_up_meets_the_timed_lengths_and_leaves_no_gradient(rank):
    with built("--var-seq-length --mbs 2 --grad-acc-steps 2 --max-steps 6") as (trainer, data, world):
        data.options.devices = 2
        world = SimpleNamespace(rank=rank, size=2, device=world.device, gather=lambda n: [n, 12], synchronize=list)
        seen = []
        trainer.root.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
        warm_lengths(trainer, data, world)
    assert set(seen) == {batch.input_ids.shape for step in range(2, 6) for batch in data.step(step, world)}
    assert len(seen) == 12  # As many passes as the rank with the most lengths.
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
