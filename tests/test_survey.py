"""The survey of architectures: its small configs, and a few of its verdicts."""

import pytest

from benchmarks import architectures
from benchmarks.small_configs import shrink, small_config


def test_gemma_4_keeps_larger_heads_in_its_full_attention():
    config = small_config("gemma4_text")
    sizes = {(kind, layer.head_dim) for kind, layer in zip(config.layer_types, config.per_layer_config, strict=True)}
    assert sizes == {("sliding_attention", 16), ("full_attention", 32)}


def test_sizes_that_differ_between_layers_still_differ_and_like_ones_stay_alike():
    sizes = {"head_dim": 128, "global_head_dim": 512, "swa_head_dim": 128, "intermediate_size": [4096] * 5 + [1024]}
    small = shrink({"num_hidden_layers": 6, **sizes})
    assert small["swa_head_dim"] == small["head_dim"] != small["global_head_dim"]
    assert len(set(small["intermediate_size"])) == 2


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_moe_text"])
def test_the_flops_of_uneven_layers_agree_with_torchs(family, tmp_path):
    architectures.write_model(family, tmp_path)
    assert architectures.attempt(tmp_path, architectures.WAYS["flops"]) == "ok"


def test_a_built_in_shape_that_cannot_be_built_is_wrong(monkeypatch):
    assert architectures.try_shape("tiny")["full size"] == "ok"
    monkeypatch.setattr("peftbench.core.model.describe.count_flops", lambda *_: 1 / 0)
    assert architectures.try_shape("tiny")["full size"].startswith("WRONG")
