"""Mixtures of experts under the compilers."""

import pytest
import torch
from harness import first_step, options_for
from reference import MIXTURES, QWEN3_5, assert_matches_stock, small_config, write_checkpoint

from peftbench.core.compat.thunder import make_arithmetic_out_of_place
from peftbench.core.compat.transformers import can_compile_float32_experts
from peftbench.core.prepare import ready_to_train
from peftbench.core.steps import forward_backward

THUNDER = "thunder --thunder-executors torch"
IN_FLOAT32 = pytest.mark.skipif(not can_compile_float32_experts(), reason="this transformers needs bfloat16")


@IN_FLOAT32
@pytest.mark.parametrize(
    ("family", "changes", "backend"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, "inductor --strategy fsdp2 --gradient-checkpointing"),
        ("qwen3_moe", {"norm_topk_prob": True}, THUNDER),  # Its router divides in place.
        ("gpt_oss", {}, f"{THUNDER} --strategy fsdp2"),  # Its experts add their biases in place.
    ],
)
def test_adapters_on_experts_match_stock(family, changes, backend, tmp_path, rows_file):
    write_checkpoint(tmp_path, family, **MIXTURES[family] | changes, num_hidden_layers=1)
    job = f"--model {tmp_path} --load-weights --dataset {rows_file} --mbs 8 --lora-targets q_proj,experts"
    found = first_step(f"{job} --jit-backend {backend}")
    assert_matches_stock(found, tmp_path, targets=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])


def test_blocks_with_adapters_on_experts_and_router_share_their_graphs(tmp_path):
    small_config("qwen3_moe", **MIXTURES["qwen3_moe"], num_hidden_layers=10).save_pretrained(tmp_path)
    options = options_for(f"--model {tmp_path} --jit-backend inductor --dtype bfloat16")
    with ready_to_train(options, backend=lambda graph, _: graph) as (trainer, data, world):
        forward_backward(trainer, next(data.step(0, world)), True, options)
        compiled = trainer.compiler.describe()
    assert (compiled["graphs"], compiled["fallbacks"]) == (2, [])


def test_only_updates_that_nothing_else_sees_are_made_out_of_place():
    def updates(given):
        fresh = given.bfloat16()
        fresh /= given + 1
        viewed = given + 2
        view = viewed[:1]
        viewed *= 3
        given.add_(1)
        return fresh, view

    in_place = []

    def backend(graph, _):
        make_arithmetic_out_of_place(graph)
        in_place.extend(word for word in ("/=", "*=", "add_(") if word in graph.code)
        return graph

    ours, stock = torch.arange(4.0), torch.arange(4.0)
    torch.testing.assert_close((torch.compile(updates, backend=backend)(ours), ours), (updates(stock), stock))
    assert in_place == ["*=", "add_("]


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [("qwen3_moe", MIXTURES["qwen3_moe"], "fused experts"), ("qwen3_5_text", QWEN3_5, "linear attention")],
)
def test_what_thunder_jit_cannot_trace_is_refused_by_name(family, changes, words, tmp_path, bench):
    small_config(family, **changes).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --jit-backend thunder+jit")
    assert (result["exit"], words in result["error"]) == (2, True)


def test_float32_experts_that_transformers_cannot_compile_are_refused(tmp_path, bench, monkeypatch):
    monkeypatch.setattr("peftbench.core.compile.can_compile_float32_experts", lambda: False)
    small_config("qwen3_moe", **MIXTURES["qwen3_moe"]).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --jit-backend inductor")
    assert (result["exit"], "Use --dtype bfloat16" in result["error"]) == (2, True)
