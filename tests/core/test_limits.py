"""Sizes past the limits, and configs that no model can have, are refused with their cause. Long runs start at once."""

import itertools
import json
import platform
import shutil
from types import SimpleNamespace

import psutil
import pytest
from harness import ROOT, built, codes, options_for
from reference import ROWS, SMALL

from peftbench.core.command_line import parse_options, read_options
from peftbench.core.data import load, packing
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.model.config import load_config
from peftbench.core.warmup import warm_lengths

HUGE = 10**20


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mbs 100000000", "more rows than the limit of 1,048,576"),
        ("--grad-acc-steps 100000000", "more rows than the limit"),
        ("--mbs 2000 --grad-acc-steps 2000", "more rows than the limit"),
        ("--mbs 1024 --seq-length 131072", "134,217,728 tokens, past the limit of 67,108,864"),
        ("--seq-length 10000000", "--seq-length 10000000 is past the limit"),
        ("--fixed-num-hidden-layers 1000000", "past the limit of 1,024"),
        ("--devices 100000", "past the limit of 16,384"),
        ("--simulate-world-size 65535", "past the limit of 16,384"),
        (f"--lora-rank {HUGE}", "--lora-rank"),
        (f"--max-steps {HUGE}", "--max-steps"),
        (f"--prefetch {HUGE}", "--prefetch"),
        (f"--save-dir x --save-every {HUGE}", "--save-every"),
    ],
)
def test_sizes_past_the_limits_are_refused(flags, words):
    with pytest.raises(InputError, match=words):
        read_options(flags.split())


def test_the_largest_real_jobs_are_within_the_limits():
    flags = "--seq-length 1048576 --grad-acc-steps 16 --devices 16384 --fixed-num-hidden-layers 126 --lora-rank 1024"
    assert read_options([*flags.split(), "--max-steps=100000000"]).devices == 16384


def test_windows_is_refused_at_the_start_and_still_gets_help(monkeypatch, capsys):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(SystemExit) as refused:
        parse_options([])
    assert refused.value.code == 2
    assert "use WSL 2" in capsys.readouterr().err
    with pytest.raises(SystemExit) as helped:
        parse_options(["--help"])
    assert helped.value.code == 0


def test_more_cpu_ranks_than_the_memory_holds_are_not_started(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    assert options_for("--devices 4").devices == 4
    with pytest.raises(InputError, match="--devices 5 starts as many processes"):
        options_for("--devices 5")


def test_a_very_long_run_warms_up_each_length_without_going_through_its_rows(rows_file):
    with built(f"--dataset {rows_file} --var-seq-length --max-steps 1000000000000") as (trainer, data, world):
        widths = []
        trainer.root.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
        warm_lengths(trainer, data, world)
    assert widths == sorted(set(map(len, ROWS)), reverse=True)


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SMALL | {"model_type": "llama"} | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": -64}, "hidden_size is -64"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"num_hidden_layers": -2}, "num_hidden_layers is -2"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "past the limit of 1,024"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "past the limit of 1,024"),
        ({"model_type": "mistral", "sliding_window": -4}, "sliding_window is -4"),
        ({"intermediate_size": -1}, "intermediate_size is -1"),
        ({"head_dim": -4}, "head_dim is -4"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ({"vocab_size": HUGE}, f"vocab_size is {HUGE}"),
        ({"model_type": "mixtral", "num_local_experts": 0}, "its experts is 0"),
        ({"model_type": "mixtral", "num_experts_per_tok": 0}, "to 0 of 8 experts"),
        ({"pad_token_id": 256}, "pad_token_id 256 is outside the vocabulary of 256"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 4}, "to 4 of 2 experts"),
        ({"attention_dropout": 2.0}, "attention_dropout is 2.0"),
    ],
)
def test_a_config_that_no_model_can_have_is_refused_by_its_key(changes, words, tmp_path, bench):
    result = bench(f"--model {write_config(tmp_path, **changes)}")
    assert result["exit"] == 2
    assert words in result["error"]


@pytest.mark.parametrize("changes", [{"pad_token_id": -1}, {"model_type": "gpt2", "pad_token_id": 256}])
def test_an_odd_value_that_the_model_can_bear_is_not_refused(changes, tmp_path, bench):
    assert bench(f"--model {write_config(tmp_path, **changes)}")["exit"] == 0


def test_a_config_with_a_byte_order_mark_gives_the_same_run(tmp_path, bench):
    model = shutil.copytree(ROOT / "tests/formats/run-1/model", tmp_path / "model")
    config = model / "config.json"
    plain = bench(f"--model {model} --load-weights")
    config.write_text(config.read_text(), encoding="utf-8-sig")
    marked = bench(f"--model {model} --load-weights")
    assert [step["loss"] for step in marked["steps"]] == [step["loss"] for step in plain["steps"]] != []


@pytest.mark.parametrize("from_file", [False, True])
def test_a_very_long_run_packs_its_rows_as_it_goes_and_in_the_same_order(from_file, rows_file, monkeypatch):
    monkeypatch.setattr(load, "DOCUMENTS_PACKED_AHEAD", 100)
    options = options_for("--packing --max-steps 1000000000000 --mbs 64" + f" --dataset {rows_file}" * from_file)
    report = new_report(options)
    data = load.load_data(load_config(options)[0], options, report)
    assert len(data.packs.packed) <= 101
    wanted = list(itertools.islice(packing.pack(data.lengths, 32), 2000))
    assert data.members(1999) == wanted[1999]
    assert [data.members(row) for row in range(2000)] == wanted
    assert data.most_documents >= max(map(len, wanted))
    assert codes(report.result) == ["data_repeats"] * from_file
