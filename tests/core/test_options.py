import importlib
import os
import shlex
import subprocess
import sys

import pytest
import torch
from harness import SCRIPT, options_for
from hypothesis import given
from hypothesis import strategies as st
from reference import small_config

from peftbench.__main__ import COMMANDS
from peftbench.core import options as options_module
from peftbench.core.command_line import build_parser, parse_options, repeat_command
from peftbench.core.errors import InputError
from peftbench.core.flags import Affects, Flag
from peftbench.core.options import Options
from peftbench.core.resolve import resolve_options
from peftbench.core.run import main


def refusal(flags, capsys):
    with pytest.raises(SystemExit) as stop:
        parse_options(shlex.split(flags))
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_the_defaults_on_a_cpu():
    o = resolve_options(parse_options(["--device", "cpu"]))
    assert (o.model, o.jit_backend, o.strategy, o.devices, o.dtype) == ("tiny", "eager", "auto", 1, "float32")
    assert (o.mbs, o.seq_length, o.grad_acc_steps, o.max_steps, o.skip_iters) == (1, 128, 1, 100, 2)
    assert (o.lora_rank, o.lora_alpha, o.lora_dropout, o.lora_targets, o.lr) == (16, 32, 0, ["all-linear"], 1e-5)


def test_the_defaults_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    o = resolve_options(parse_options(["--devices", "2"]))
    assert (o.model, o.dtype, o.adapter_dtype) == ("meta-llama/Llama-3.2-1B", "bfloat16", "bfloat16")
    assert o.strategy == "fsdp2"
    with pytest.raises(InputError, match="needs 3 GPU"):
        resolve_options(parse_options(["--devices", "3"]))


def test_aliases_and_letter_case():
    o = options_for("--compile TorchJIT --strategy DDP --attn-implementation SDPA --kernels Stock --lora-targets a,b")
    assert (o.jit_backend, o.strategy, o.attn_implementation, o.kernels) == ("inductor", "ddp", "sdpa", "stock")
    assert o.lora_targets == ["a", "b"]


def test_fast_expands_and_given_flags_win():
    assert (options_for("--fast").jit_backend, options_for("--fast").loss) == ("inductor", "chunked")
    assert (options_for("--loss stock --fast").jit_backend, options_for("--loss stock --fast").loss) == (
        "inductor",
        "stock",
    )
    command = repeat_command(options_for("--fast"))
    assert "--jit-backend inductor --loss chunked" in command
    assert "--fast" not in command


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mbs 0", "at least 1"),
        ("--devices 4 --shard-size 3", "does not divide the 4"),
        ("--shard-size 2", "does not divide the 1"),
        ("--strategy ddp --cpu-offload --no-reshard-after-forward", "shards nothing"),
        ("--simulate-world-size 8 --devices 8", "one rank on one device"),
        ("--simulate-world-size 8 --check", "means nothing"),
        ("--simulate-world-size 1", "at least 2"),
        ("--packing --attn-implementation flash_attention_2", "keep packed documents apart"),
        ("--packing --var-seq-length", "nothing to vary"),
        ("--activation-offload --cuda-graphs", "no copies to the host"),
        ("--save-every 5", "needs --save-dir"),
        ("--resume out --forward-only", "need real training"),
        ("--report-to mlflow", "tensorboard, wandb or both"),
        ("--mbs 1.5", "whole number"),
        ("--seq-length 1", "at least 2"),
        ("--lr nan", "not a number"),
        ("--lr inf", "not a number"),
        ("--lora-dropout 1", "below 1"),
        ("--lora-targets ,", "one or more names"),
        ("--lora-targets all-linear,lm_head", "not both"),
        ("--max-steps 2", "leaves none"),
        ("--jit-backend tvm", "invalid choice"),
        ("--forward-only --gradient-checkpointing", "Drop one"),
        ("--thunder-executors cudnn", "needs --jit-backend thunder"),
        ("--jit-backend inductor --compile-scope model --devices 2", "cannot run under fsdp2"),
        ("--sdpa-backend flash --attn-implementation eager", "needs --attn-implementation sdpa"),
        ("--sdpa-backend cudnn --jit-backend thunder", "--thunder-executors cudnn"),
        ("--no-hopper-matmuls", "add --kernels fused or --fast"),
        ("--tokenizer gpt2", "need --dataset"),
        ("--kernels quick", "package.module:function"),
        ("--kernels fused --jit-backend inductor", "Use --jit-backend eager"),
        ("--cuda-graphs --var-seq-length", "one shape"),
        ("--cuda-graphs --skip-iters 1", "two warm-up steps"),
        ("--fp8 --method full", "frozen bfloat16 weights"),
        ("--fp8 --jit-backend thunder", "transformer_engine"),
        ("--model ''", "cannot be empty"),
        ("--output .", "it is a folder"),
        ("--output new/", "it is a folder"),
        ("--output no/such/folder/result.json", "No such file"),
        ("--dataset rows.jsonl --output ./rows.jsonl", "an input of this run"),
    ],
)
def test_bad_options_get_a_short_message(flags, words, capsys):
    message = refusal(flags, capsys)
    assert words in message
    assert len(message.splitlines()) == 2


def test_a_result_may_sit_in_the_model_folder_but_replaces_none_of_its_files(tmp_path, bench, capfd):
    small_config("llama").save_pretrained(tmp_path)
    job = f"--device cpu --model {tmp_path} --max-steps 3 --output"
    assert "not an earlier result" in refusal(f"{job} {tmp_path}/config.json", capfd)
    assert bench(f"--model {tmp_path}")["exit"] == 0
    assert main(f"{job} {tmp_path}/result.json".split()) == 0


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ("--method full --lora-rank 4 --adapter-dtype bfloat16 --lr 1e-4", ["--lora-rank", "--adapter-dtype"]),
        ("--forward-only --lr 1 --lora-rank 4", ["--lr"]),
        ("--compile-scope model", ["--compile-scope"]),
        ("--dataset {rows} --tokenizer absent", ["--tokenizer"]),
        ("--method full --forward-only", []),
    ],
)
def test_flags_with_no_effect_are_named(flags, unused, rows_file, bench):
    warnings = bench(flags.format(rows=rows_file))["warnings"]
    assert [warning["message"].split()[0] for warning in warnings if warning["code"] == "flag_unused"] == unused


def test_devices_must_agree_with_the_launcher(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert parse_options([]).devices == 4
    assert "launcher started 4" in refusal("--devices 2", capsys)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit) as ending:
        importlib.import_module(f"peftbench.commands.{command}").main(["--help"])
    assert (ending.value.code, capsys.readouterr().out.startswith("usage:")) == (0, True)


@pytest.mark.parametrize(("flags", "status", "words"), [("--help", 0, "--jit-backend"), ("--mbs=0", 2, "--mbs")])
def test_help_and_bad_options_answer_without_importing_torch(flags, status, words):
    done = subprocess.run([sys.executable, "-X", "importtime", SCRIPT, flags], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert words in done.stdout + done.stderr
    assert "argparse" in imported
    assert "torch" not in imported


def test_a_missing_package_is_named(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError(\"No module named 'numpy'\")")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, env=environment)
    assert done.returncode == 2
    assert done.stderr == "Error: No module named 'numpy'. Run: pip install -r requirements.txt\n"


FLAGS = {
    "model": st.text(min_size=1).filter(lambda text: "\0" not in text),
    "mbs": st.integers(1, 64),
    "lr": st.floats(0, 1),
    "lora-alpha": st.floats(0.1, 100),
    "lora-targets": st.sampled_from(["q_proj", "q_proj, v_proj"]),
    "jit-backend": st.sampled_from(["eager", "torchjit", "Thunder", "thunder+jit"]),
    "dtype": st.sampled_from(["auto", "bfloat16"]),
    "adapter-dtype": st.sampled_from(["auto", "bfloat16", "float32"]),
    "loss": st.sampled_from(["stock", "chunked"]),
    "devices": st.integers(1, 4),
}


@given(st.fixed_dictionaries({}, optional=FLAGS), st.sets(st.sampled_from(["--fast", "--check", "--var-seq-length"])))
def test_the_recorded_command_gives_the_same_options(values, switches):
    flags = ["--device=cpu", *(f"--{name}={value}" for name, value in values.items()), *switches]
    first = resolve_options(parse_options(flags))
    again = resolve_options(parse_options(shlex.split(repeat_command(first))[2:]))
    assert vars(again) == vars(first) | {"fast": False}


def test_a_later_flag_leaves_older_abbreviations_their_meaning(monkeypatch, capsys):
    later = Flag(None, "clip", Affects.UPDATE, float, release=2)
    monkeypatch.setattr(Options, "max_grad_norm", later, raising=False)
    monkeypatch.setitem(options_module.FLAGS, "max_grad_norm", later)
    options = parse_options(["--max", "3", "--max-g", "0.5"])
    assert (options.max_steps, options.max_grad_norm, parse_options([]).max_steps) == (3, 0.5, 100)
    assert "ambiguous" in refusal("--m 3", capsys)
    assert "--max " not in build_parser().format_help()


def test_options_of_an_older_result_give_the_parsers_default_for_every_flag_that_they_lack():
    defaults = vars(build_parser().parse_args([]))
    assert {name: getattr(Options(), name) for name in defaults} == defaults
    assert set(Options.__annotations__) == set(defaults)
