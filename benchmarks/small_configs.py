"""A small config for any causal-LM architecture, by rules on the names of its settings."""

import re
from typing import Any

import transformers

LAYERS = 4
SIZES = {  # The first pattern that matches a whole name gives its value.
    r"vocab_size(_per_layer_input)?|.*_vocab_size|n_words": 256,
    r"hidden_size|n_embd|d_model|emb_dim|embed_dim|word_embed_proj_dim|embedding_(size|dim)|lru_width": 64,
    r"(attention|pooler)_hidden_size|output_dim|out_hidden_size|d_embed": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d_ff|dff|d_inner|dim_ff": 128,
    r"(num|n)_(hidden_)?layers?|(de|en)coder_layers|depth|num_blocks": LAYERS,
    r"(swa_)?num_(attention_)?heads|n_heads?|.*_attention_heads|index_n_heads|linear_num_(key_|value_)?heads": 4,
    r"indexer_kv_heads": 1,
    r"indexer_(n_heads|budget|compress_ratio)": 4,
    r".*(key_value|kv)_heads": 4,
    r"(.*_)?head_(dim|size)|kv_channels|d_head": 16,
    r"rotary_dim": 8,
    r".*lora_rank|hidden_size_per_layer_input|mamba_d_state|state_size|ssm_state_size": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts": 2,
    r"n_group|topk_group|(mamba_)?n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"sliding_window|attention_chunk_size|(mamba_)?chunk_size|window_size|attention_window_size": 8,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_head": 16,
    r"mamba_d_ssm": 128,
}
# Some classes have no usable default for these.
UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|indexer_\w+|sliding_window"
OWN: dict[str, dict[str, Any]] = {  # What must agree in a way that the names do not show.
    "mamba2": {"num_heads": 8},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "deepseek_v4": {"partial_rotary_factor": 0.5, "qk_rope_head_dim": 8, "rope_parameters": None},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_dt_rank": 4},
    "zamba2": {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3], "attention_hidden_size": 128, "attention_head_dim": 32},
    "xmod": {"default_language": "en_XX"},
    "xlm": {"causal": True},
    "reformer": {"axial_pos_embds": False},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1, "num_key_value_heads": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "bailing_hybrid": {"num_expert_group": 1},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None},
}


def takes_a_size(key: str, value: Any) -> bool:
    """Zero and None mostly turn a feature off, and then they stay."""
    if type(value) is int:
        return value > 0
    return value is None and re.fullmatch(UNSET, key) is not None


def size_for(key: str) -> int | None:
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)


def other_size(key: str, size: int) -> int:
    """For the layers that differ from the rest. The key-value heads must still divide the attention heads."""
    return size // 2 if re.search("(key_value|kv)_heads", key) else size * 2


def differs_from_plain(key: str, settings: dict[str, Any]) -> bool:
    """Whether a setting for one kind of layer, such as `global_head_dim`, differs from that of the others."""
    plain = re.sub(r"(global|swa|sliding)_", "", key)
    return isinstance(settings.get(plain), int) and settings[plain] != settings[key]


def sample_layers(values: list[Any]) -> list[int]:
    """LAYERS indices into a per-layer list, among which every kind of layer appears."""
    texts = list(map(str, values))
    firsts = [texts.index(text) for text in dict.fromkeys(texts)]
    return [firsts[index % len(firsts)] for index in range(LAYERS)]


def shrink_list(key: str, values: list[Any]) -> list[Any]:
    sampled = [values[index] for index in sample_layers(values)]
    size = size_for(key)
    if size is None:
        return sampled
    return [size if value == values[0] else other_size(key, size) for value in sampled]


def shrink_overrides(settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """`per_layer_config`, for the layers that `layer_types` keeps. It holds only what differs from the whole config."""
    by_index = {int(index): override for index, override in settings["per_layer_config"].items()}
    overrides = [by_index.get(index, {}) for index in range(settings["num_hidden_layers"])]
    small = {}
    for index, source in enumerate(sample_layers(settings.get("layer_types") or overrides)):
        small[index] = dict(overrides[source])
        for key, value in overrides[source].items():
            if value and (size := size_for(key)):
                small[index][key] = other_size(key, size)
    return small


def shrink(settings: dict[str, Any]) -> dict[str, Any]:
    """Layers that differ in a size still do so afterwards."""
    layers = next((settings[key] for key in ("num_hidden_layers", "num_layers") if key in settings), None)
    small: dict[str, Any] = {}
    for key, value in settings.items():
        size = size_for(str(key))
        if key == "per_layer_config" and value:
            value = shrink_overrides(settings)
        elif isinstance(value, dict):
            value = shrink(value)
        elif size is not None and takes_a_size(key, value):
            value = other_size(key, size) if value and differs_from_plain(key, settings) else size
        elif isinstance(value, list) and len(value) == layers and not re.search("section|token|out_", key):
            value = shrink_list(key, value)
        elif re.search(r"(pad|bos|eos)_(token_id|index)", str(key)) and value is not None:
            value = 0 if "pad" in key else 1
        elif isinstance(value, float) and re.search("drop|jitter", key):
            value = 0.0
        small[key] = value
    if "qk_head_dim" in small:
        small["qk_head_dim"] = 32
    if "is_decoder" in small:
        small["is_decoder"] = True
    return small


def small_config(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = shrink(kind().to_dict()) | OWN.get(model_type, {})
    for part in (settings, settings.get("text_config") or {}):
        if "initializer_range" in part:
            part["initializer_range"] = 0.1  # At 0.02, every loss is alike.
    return kind.from_dict(settings)
