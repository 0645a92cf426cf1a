"""Which GPUs, how many, how long and at what cost."""

import json
import shlex
import sys

import pytest
from harness import ROOT

import peftbench
from peftbench.commands import plan
from peftbench.commands.plan.text import describe
from peftbench.core.command_line import parse_options
from peftbench.core.errors import InputError

# 15 GiB of weights in few tensors, so that a trace is quick.
JOB = "--model meta-llama/Llama-3.1-8B --seq-length 4096 --lora-targets q_proj"
ONE_RECIPE = f"{JOB} --method lora --no-fp8 --mbs 1 --kernels stock --jit-backend eager --no-activation-offload"
MEASURED = "--model meta-llama/Llama-3.1-8B --seq-length 4096 --method lora --no-fp8 --gpus 1"
TOKENS = 3e7
PRICES = {"rtx4090": 0.4, "h100": 2.5}
[FAST_RUN] = (ROOT / "benchmarks/reference/h100/results").glob("model=Llama-3.1-8B+fast*")


def planned(flags):
    return plan.make_plan(*plan.read_arguments(shlex.split(flags)))


def flags_of(choice):
    return shlex.split(choice["command"].partition("benchmark_peft.py")[2])


def choice_with(result, gpu, role, changes=None):
    [choice] = [
        choice
        for choice in result["choices"]
        if (choice["gpu"], choice["changes_numbers"]) == (gpu, changes) and role in choice["roles"]
    ]
    return choice


def write_lengths(folder, lengths):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"input_ids": [7] * length}) + "\n" for length in lengths))
    return path


def choice_codes(result):
    return [warning["code"] for warning in result["choice_warnings"]]


@pytest.fixture(scope="module")
def two_kinds():
    job = {"model": "meta-llama/Llama-3.1-8B", "seq_length": 4096, "lora_targets": "q_proj", "fp8": False}
    return peftbench.plan(**job, gpu=list(PRICES), price=PRICES, gpus=2, tokens=TOKENS, epochs=2)


def test_each_kind_has_its_fewest_cheapest_and_fastest_way(two_kinds):
    for gpu in PRICES:
        fewest, cheapest, fastest = (choice_with(two_kinds, gpu, role) for role in ("fewest", "cheapest", "fastest"))
        assert (fewest["gpus"], fastest["gpus"]) == (1, 2)
        assert cheapest["cost_low"] <= min(fewest["cost_low"], fastest["cost_low"]) * 1.1
        assert fastest["hours_low"] < fewest["hours_low"]
    costs = {choice["gpu"]: choice["cost_low"] * choice["cost_high"] for choice in two_kinds["choices"]
             if "cheapest" in choice["roles"] and not choice["changes_numbers"]}  # fmt: skip
    assert two_kinds["choices"][two_kinds["recommended"]]["gpu"] == min(costs, key=costs.get)


def test_memory_is_saved_only_where_the_card_needs_it(two_kinds):
    small, large = (parse_options(flags_of(choice_with(two_kinds, gpu, "fewest"))) for gpu in PRICES)
    assert (small.kernels, small.gradient_checkpointing) == ("fused", True)
    assert (large.kernels, large.gradient_checkpointing) == ("fused", False)


def test_qlora_is_listed_apart_and_never_recommended(two_kinds):
    for choice in two_kinds["choices"]:
        job = parse_options(flags_of(choice))
        assert (job.method == "qlora", job.fp8) == (choice["changes_numbers"] == "QLoRA", False)
    assert choice_with(two_kinds, "rtx4090", "cheapest", "QLoRA")
    assert two_kinds["choices"][two_kinds["recommended"]]["changes_numbers"] is None


def test_cost_is_hours_times_cards_times_price(two_kinds):
    for choice in two_kinds["choices"]:
        hourly = choice["gpus"] * PRICES[choice["gpu"]]
        wanted = [choice["hours_low"] * hourly, choice["hours_high"] * hourly]
        assert [choice["cost_low"], choice["cost_high"]] == pytest.approx(wanted)
        job = parse_options(flags_of(choice))
        assert (job.price, job.epochs, job.devices) == (PRICES[choice["gpu"]], 2, choice["gpus"])


def test_the_range_is_narrow_only_on_the_card_that_was_measured(two_kinds):
    def half_width(choice):
        return (choice["hours_high"] - choice["hours_low"]) / (choice["hours_high"] + choice["hours_low"])

    unmeasured, measured = (choice_with(two_kinds, gpu, "fewest") for gpu in PRICES)
    assert half_width(measured) <= 0.15 < half_width(unmeasured)
    assert "rtx4090: ±35%, from the datasheet; we have not measured this card" in describe(two_kinds)


def test_a_choices_command_fits_with_the_same_peak_in_a_plan_of_its_own(two_kinds):
    choice = choice_with(two_kinds, "rtx4090", "fastest")
    own, job = plan.read_arguments([*flags_of(choice), "--gpu", "rtx4090"])
    row = plan.make_planner(own, job, {"warnings": []}).row(job)
    assert row["fits"]
    assert row["peak_bytes"] == pytest.approx(choice["peak_bytes"], rel=0.002)


def test_the_text_opens_with_the_choices_and_keeps_the_scaling_table(two_kinds):
    text = describe(two_kinds)
    command = two_kinds["choices"][two_kinds["recommended"]]["command"]
    marks = ["1 x rtx4090", "These change the numbers", command, "LoRA on", "GiB short", "largest --mbs  link allows"]
    places = [text.index(mark) for mark in marks]
    assert places == sorted(places)


def test_given_flags_stay_and_the_job_as_given_keeps_its_figures():
    flags = f"{ONE_RECIPE} --no-gradient-checkpointing --gpu l40s --gpu-memory 38 --link-speed 0.5"
    chosen, plain = planned(f"{flags} --tokens 1e6"), planned(flags)
    assert plain["choices"] == []
    assert {key: chosen[key] for key in ("job", "scaling", "advice", "command")}.items() <= plain.items()
    jobs = [parse_options(flags_of(choice)) for choice in chosen["choices"]]
    assert {(job.kernels, job.mbs, job.gradient_checkpointing) for job in jobs} == {("stock", 1, False)}


def test_a_recommended_way_that_the_link_binds_is_warned_of():
    flags = f"{ONE_RECIPE} --gradient-checkpointing --loss chunked --gpu l40s --gpu-memory 16 --link-speed 0.5"
    chosen, plain = planned(f"{flags} --tokens 1e6"), planned(flags)
    assert chosen["choices"][chosen["recommended"]]["link_bound"]
    assert "kept as given --method lora --no-fp8" in " ".join(describe(chosen).split())
    assert "choice_link_bound" in choice_codes(chosen)
    assert "advice_link_bound" in [warning["code"] for warning in plain["warnings"]]


def test_a_result_stands_in_for_the_estimate():
    result = planned(
        f"{MEASURED} --no-gradient-checkpointing --lr 0.5 --tokens {TOKENS} --epochs 3 --measured {FAST_RUN}"
    )
    rate = json.loads(FAST_RUN.read_text())["throughput"]["tokens_per_second_per_gpu"]
    choice = choice_with(result, "h100", "measured")
    assert [choice["hours_low"], choice["hours_high"]] == pytest.approx([3 * TOKENS / rate / 3600] * 2, rel=0.04)
    assert {other["basis"] for other in result["choices"]} <= {"measured", "scaled"}
    assert parse_options(flags_of(choice)).lr == 0.5


def test_a_result_on_other_rows_counts_by_its_slots_and_cannot_win_against_a_given_flag(tmp_path):
    rows = write_lengths(tmp_path, [512] * 8)
    kept = json.loads(FAST_RUN.read_text())
    kept["config"]["dataset"] = "elsewhere/rows.jsonl"  # As if its first rows had been full.
    (tmp_path / "run.json").write_text(json.dumps(kept))
    given = "--no-packing --no-var-seq-length --mbs 1 --gradient-checkpointing"
    result = planned(f"{MEASURED} {given} --dataset {rows} --measured {tmp_path}/run.json")
    choice = choice_with(result, "h100", "measured", "its own flags")
    hours = 8 * 4096 / kept["throughput"]["tokens_per_second_per_gpu"] / 3600
    assert [choice["hours_low"], choice["hours_high"]] == pytest.approx([hours] * 2, rel=0.04)
    assert choice_with(result, "h100", "cheapest")["peak_bytes"] < 0.7 * choice["peak_bytes"]


def test_short_rows_are_packed_where_the_card_can_and_a_head_with_an_adapter_keeps_the_stock_loss(tmp_path):
    rows = write_lengths(tmp_path, [8, 16] * 20)
    job = "--model tiny --seq-length 64 --lora-targets q_proj,lm_head --method lora --no-fp8 --gpus 1 --mbs 2"
    result = planned(f"{job} --no-gradient-checkpointing --dataset {rows} --gpu h100,t4")
    new, old = (parse_options(flags_of(choice_with(result, gpu, "cheapest"))) for gpu in ("h100", "t4"))
    assert (new.packing, new.dtype, new.loss) == (True, "bfloat16", "stock")
    assert (old.var_seq_length, old.dtype, old.jit_backend, old.kernels) == (True, "float32", "eager", "stock")
    assert choice_with(result, "t4", "cheapest", "float16")
    assert result["workload"]["tokens"] == 480


def test_rows_that_come_packed_stay_apart_and_heavy_truncation_gets_a_warning(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text((json.dumps({"input_ids": [7] * 48, "seq_lengths": [16, 16, 16]}) + "\n") * 9)
    job = "--model tiny --seq-length 32 --lora-targets q_proj --method lora --no-fp8 --gpus 1 --mbs 1"
    result = planned(f"{job} --no-gradient-checkpointing --dataset {rows}")
    assert parse_options(flags_of(choice_with(result, "h100", "cheapest"))).packing
    assert "cuts off 33% of the tokens" in describe(result)


def test_a_machine_without_the_fused_kernels_says_that_its_plan_lacks_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "peftbench.addons.fused", None)
    job = "--model tiny --lora-targets q_proj --method lora --no-fp8 --gpus 1 --mbs 1 --no-gradient-checkpointing"
    result = planned(f"{job} --tokens 1e6")
    assert parse_options(flags_of(choice_with(result, "h100", "cheapest"))).kernels == "stock"
    assert choice_codes(result) == ["fused_left_out"]


def test_offloading_is_tried_where_a_slow_link_needs_a_larger_batch():
    job = f"{JOB} --method lora --no-fp8 --kernels fused --gradient-checkpointing --strategy fsdp2"
    result = planned(f"{job} --gpu l4 --gpu-memory 16 --link-speed 1 --gpus 4 --tokens 1e6")
    cheapest = choice_with(result, "l4", "cheapest")
    assert (cheapest["link_bound"], "--activation-offload" in cheapest["flags"]) == (False, True)


def test_attention_is_kept_in_some_blocks_where_all_do_not_fit_and_a_row_without_it_tells_fast_so(monkeypatch):
    monkeypatch.setattr("peftbench.core.spare_memory.SMALL_BYTES", 0)
    job = "--model meta-llama/Llama-3.1-8B --fixed-num-hidden-layers 6 --seq-length 32768 --gradient-checkpointing"

    def fastest(gib):
        result = planned(
            f"{job} --method lora --no-fp8 --no-activation-offload --tokens 1e8 --gpus 1 --gpu-memory {gib}"
        )
        return choice_with(result, "h100", "fastest")

    some, none = fastest(10.88), fastest(9.9)
    assert some["flags"] == ["--fast", "--keep-attention", "--keep-attention-blocks 5"]
    assert none["flags"] == ["--fast", "--no-keep-attention"]
    assert some["hours_low"] < none["hours_low"]
    assert some["peak_bytes"] > none["peak_bytes"]


def test_the_fewest_cards_may_be_an_odd_number():
    result = planned(
        f"{ONE_RECIPE} --gradient-checkpointing --loss chunked --gpu l4 --gpu-memory 15 --tokens 1e6 --gpus 2"
    )
    assert "does not fit on 2 x l4: it takes 3" in describe(result)
    fewest = choice_with(result, "l4", "fewest")["gpus"]
    fitting = [row["gpus"] for row in result["scaling"] if row["fits"]]
    assert (fewest, min(fitting)) == (3, 4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu h100,gtx1080", "invalid choice: 'gtx1080'"),
        ("--gpu h100,l40s --price 2.5", "--price has none for the l40s"),
        ("--price l40s=1", "--price names l40s"),
        ("--price h100=1,h100=2", "one price"),
        ("--price h100=nan", "--price"),
        ("--gpu h100,l40s --gpu-memory 40", "describes one kind of GPU"),
        ("--gpu t4 --dtype bfloat16", "has no bfloat16"),
        (f"{JOB} --measured {FAST_RUN}", "has --lora-targets"),
        (f"{MEASURED} --gpu l40s --measured {FAST_RUN}", "Add h100 to --gpu"),
        ("--measured result.json --output ./result.json", "would replace"),
        (f"{MEASURED} --measured {FAST_RUN} --gpu rtx4090 --peak-tflops 165", "Add h100 to --gpu"),
        (f"{MEASURED} --measured {FAST_RUN} --dataset rows.jsonl", "has --dataset None"),
        ("--model tiny --dataset nowhere.jsonl --price 1", "nowhere.jsonl"),
    ],
)
def test_bad_input_is_refused_with_its_cause(flags, words):
    with pytest.raises(InputError, match=words):
        planned(flags)
