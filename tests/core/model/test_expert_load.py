"""The experts' load, and --routing-skew."""

import pytest
import torch
from harness import built, codes, first_step
from reference import MIXTURES, ROWS, small_config, stock_model, write_checkpoint, write_rows

from peftbench.core.command_line import read_options
from peftbench.core.errors import InputError
from peftbench.core.expert_load import measure_expert_load
from peftbench.core.model.experts import routed_experts

WIDE = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "hidden_size": 256}


def stock_loads(folder, row):
    """Counted from what the experts of plain transformers are given."""
    model = stock_model(folder)
    chosen = []
    for path, module in model.named_modules():
        if path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].flatten().tolist()))
    model(input_ids=torch.tensor([row]))
    return [max(map(picks.count, range(8))) / (len(picks) / 8) for picks in chosen]


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_moe", "--strategy fsdp2"), ("gpt_oss", "--lora-targets experts"), ("gemma4_text", "--loss chunked")],
)
def test_the_load_is_the_busiest_experts_tokens_over_the_mean(family, flags, tmp_path, bench):
    folder = write_checkpoint(tmp_path / "model", family, **MIXTURES[family])
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    result = bench(f"--model {folder} --load-weights --dataset {rows} {flags}")
    wanted = stock_loads(folder, ROWS[0])
    assert result["expert_load"]["by_layer"] == pytest.approx(wanted)
    assert f"{max(wanted):.1f} x in the worst" in result["stdout"]


def test_the_load_is_known_where_kernels_never_call_the_experts(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe", **MIXTURES["qwen3_moe"])
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    with built(f"--model {folder} --load-weights --dataset {rows}", nonzero_adapters=False) as (trainer, data, world):
        for path in routed_experts(trainer.model):
            mlp = trainer.model.get_submodule(path.rpartition(".")[0])
            mlp.forward = lambda hidden, router=mlp.gate: hidden * router(hidden)[1].mean()
        by_layer = measure_expert_load(trainer, data, world)["by_layer"]
    assert (len(by_layer), by_layer[0]) == (2, pytest.approx(stock_loads(folder, ROWS[0])[0]))


def test_a_dense_model_has_no_load(bench):
    result = bench()
    assert (result["expert_load"], "expert load" in result["stdout"]) == (None, False)


def test_a_skew_gives_about_the_load_that_it_names(tmp_path, bench):
    """Without the flag, these blocks make all tokens alike, as those of a model of full size do."""
    shape = WIDE | {"vocab_size": 4096, "initializer_range": 0.04, "num_hidden_layers": 6, "head_dim": 128}
    small_config("qwen3_moe", **shape).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --seq-length 2048 --max-steps 1 --skip-iters 0 --forward-only"
    assert "routing_collapsed" in codes(bench(job))
    even = bench(f"{job} --routing-skew 1")
    assert (even["expert_load"]["median"] < 1.6, "routing_collapsed" in codes(even)) == (True, False)
    skewed = bench(f"{job} --routing-skew 4")
    assert skewed["expert_load"]["median"] == pytest.approx(4, rel=0.15)
    assert "routing_skew_sha256" in skewed["environment"]


@pytest.mark.parametrize("family", MIXTURES)
def test_a_skew_changes_only_the_routers_and_an_untied_embedding_however_they_are_sharded(family, tmp_path):
    small_config(family, **MIXTURES[family]).save_pretrained(tmp_path)
    even, skewed, sharded = (
        first_step(f"--model {tmp_path} {flags}")["weights"]
        for flags in ("", "--routing-skew 1.5", "--routing-skew 1.5 --strategy fsdp2")
    )
    changed = [name for name in even if not torch.equal(even[name], skewed[name])]
    routers = [name for name in changed if "router." in name or ".gate." in name]
    tied = small_config(family, **MIXTURES[family]).tie_word_embeddings
    assert len(routers) == 2
    assert ["embed_tokens" in name for name in changed if name not in routers] == ([] if tied else [True])
    assert all(torch.equal(skewed[name], sharded[name]) for name in skewed)


def test_a_skew_that_cannot_be_given_is_refused(tmp_path, bench):
    small_config("qwen3_moe", **MIXTURES["qwen3_moe"]).save_pretrained(tmp_path)
    for flags, words in [("", "finds no router"), (f"--model {tmp_path}", "out of reach with 2 of 8")]:
        result = bench(f"{flags} --routing-skew 3")
        assert (result["exit"], words in result["error"]) == (2, True)
    with pytest.raises(InputError, match="is for random weights"):
        read_options(["--routing-skew=2", "--load-weights"])


def test_a_run_does_not_resume_on_routers_with_another_skew(tmp_path, bench):
    small_config("qwen3_moe", **MIXTURES["qwen3_moe"]).save_pretrained(tmp_path / "model")
    assert bench(f"--model {tmp_path}/model --routing-skew 1.5 --save-dir {tmp_path}/saved")["exit"] == 0
    result = bench(f"--model {tmp_path}/model --resume {tmp_path}/saved --max-steps 8")
    assert (result["exit"], "--routing-skew 1.5" in result["error"]) == (2, True)
