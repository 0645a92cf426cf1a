"""--lora-targets on mixtures of experts."""

import warnings

import peft
import pytest
import torch
import transformers
from harness import first_step, meta_model_for, options_for
from reference import MIXTURES, ROWS, assert_matches_stock, padded, small_config, write_checkpoint

from peftbench.core.errors import InputError
from peftbench.core.model.describe import lora_reach

ATTENTION = "q_proj,k_proj,v_proj,o_proj"
SEVEN = f"{ATTENTION},gate_proj,up_proj,down_proj"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
OLD_PEFT = peft.__version__.startswith("0.21")


def ranks(folder, targets):
    options = options_for(f"--model {folder} --attn-implementation eager --lora-targets {targets}")
    return lora_reach(meta_model_for(options))["adapter_ranks"]


@pytest.fixture
def qwen3_moe(tmp_path):
    return write_checkpoint(tmp_path / "model", "qwen3_moe", **MIXTURES["qwen3_moe"])


@pytest.mark.parametrize(("family", "targets"), [("qwen3_moe", SEVEN), ("mixtral", "q_proj,w1,w2,w3,gate")])
def test_the_names_of_unfused_experts_mean_what_they_do_in_peft(family, targets, tmp_path, rows_file):
    write_checkpoint(tmp_path, family, **MIXTURES.get(family, {}))
    found = first_step(f"--model {tmp_path} --load-weights --dataset {rows_file} --mbs 8 --lora-targets {targets}")
    assert any("experts" in name for name in found["adapters"])
    assert_matches_stock(found, tmp_path, targets=targets.split(","))


@pytest.mark.parametrize("family", MIXTURES)
def test_the_experts_of_any_family_train_as_pefts_target_parameters(family, tmp_path, rows_file):
    write_checkpoint(tmp_path, family, **MIXTURES[family])
    job = f"--model {tmp_path} --load-weights --dataset {rows_file} --mbs 8 --attn-implementation eager"
    found = first_step(f"{job} --lora-targets {ATTENTION},experts")
    assert_matches_stock(found, tmp_path, targets=ATTENTION.split(","), target_parameters=STACKS)


@pytest.mark.parametrize(
    ("family", "beside_attention"),
    [
        ("qwen3_moe", set()),
        ("gpt_oss", set()),
        ("gemma4_text", {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}),  # Its router is a linear layer.
        ("qwen3_5_moe_text", {f"mlp.shared_expert{end}" for end in (".gate_proj", ".up_proj", ".down_proj", "_gate")}),
    ],
)
def test_dense_linear_leaves_out_experts_and_router(family, beside_attention, tmp_path):
    small_config(family, **MIXTURES[family]).save_pretrained(tmp_path)
    dense = ranks(tmp_path, "dense-linear")
    assert {name for name in dense if "attn." not in name} == beside_attention
    assert {f"self_attn.{name}" for name in ATTENTION.split(",")} <= dense.keys()
    both = ranks(tmp_path, "dense-linear,experts")
    assert {name.removeprefix("mlp.") for name in both.keys() - dense.keys()} == set(STACKS)
    assert set(both.values()) == {16}


def test_on_a_dense_model_dense_linear_is_all_linear():
    assert ranks("tiny", "dense-linear") == ranks("tiny", "all-linear")


@pytest.mark.parametrize(("targets", "stacks"), [("dense-linear", 0), (f"{SEVEN},experts", 2)])
def test_a_dense_layer_that_is_named_like_the_experts_is_told_from_them(targets, stacks, tmp_path):
    small_config("qwen3_moe", **MIXTURES["qwen3_moe"], mlp_only_layers=[0]).save_pretrained(tmp_path)
    if OLD_PEFT:
        with pytest.raises(InputError, match=r"Install peft 0\.22"):
            ranks(tmp_path, targets)
        return
    found = ranks(tmp_path, targets)
    assert (len(found), found["mlp.down_proj"], set(found.values())) == (7 + stacks, 16, {16})


def test_one_stack_can_be_named(tmp_path):
    small_config("gpt_oss", **MIXTURES["gpt_oss"]).save_pretrained(tmp_path)
    assert ranks(tmp_path, "gate_up_proj") == {"mlp.experts.gate_up_proj": 16}


def test_the_summary_gives_the_ranks_and_peft_warns_of_nothing(qwen3_moe, bench):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = bench(f"--model {qwen3_moe}")
    assert [str(warning.message) for warning in caught if "peft" in warning.filename.split("/")] == []
    assert "2 x mlp.gate at rank 16; 2 x mlp.experts.gate_up_proj at rank 32\n" in result["stdout"]


def test_saved_adapters_on_experts_open_in_plain_peft(qwen3_moe, tmp_path, rows_file, bench):
    job = f"--model {qwen3_moe} --load-weights --dataset {rows_file} --mbs 8 --lr 1e-2 --lora-targets experts"
    steps = bench(f"{job} --save-dir {tmp_path}/saved --save-every 3")["steps"]
    base = transformers.AutoModelForCausalLM.from_pretrained(qwen3_moe)
    with torch.no_grad():
        loss = peft.PeftModel.from_pretrained(base, tmp_path / "saved/step-3")(**padded(ROWS)).loss
    assert loss.item() == pytest.approx(steps[3]["loss"], rel=1e-5)
    assert steps[3]["loss"] < steps[0]["loss"] - 0.1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-targets q_proj,gate_proj", "Name both"),
        ("--lora-targets q_proj,w1,w3", "w1,w3 matches nothing"),
        ("--lora-targets q_proj,self_attn.down_proj", "self_attn.down_proj matches nothing"),
        ("--lora-dropout 0.1", "use --lora-targets dense-linear"),
        ("--model tiny --lora-targets q_proj,experts", "no routed experts"),
    ],
)
def test_targets_that_cannot_be_met_are_refused(flags, words, qwen3_moe, bench):
    result = bench(f"--model {qwen3_moe} {flags}")
    assert (result["exit"], words in result["error"]) == (2, True)
