"""The attention of a model that has no SDPA, where --attn-implementation does not name one."""

from __future__ import annotations

import importlib.util

import torch
from loguru import logger

from ..errors import InputError
from ..options import Options, altered
from .build import construct
from .config import Config, head_size_of, load_config

FLEX_HEAD_SIZES = range(16, 256 + 1)  # Triton's products need 16, and torch has tuned no tiles beyond 256.


def builds_with(attention: str, config: Config, options: Options) -> bool:
    try:
        with torch.device("meta"):
            construct(config, altered(options, attn_implementation=attention))
    except InputError:
        return False
    return True


def why_not_flex(config: Config, options: Options) -> str | None:
    """Why flex_attention cannot run this job. It completes "flex_attention"."""
    text = config.get_text_config()
    if options.device != "cuda":
        return "trains only on a GPU"
    if not builds_with("flex_attention", config, options):
        return "does not support this model"
    if importlib.util.find_spec("triton") is None:
        return "needs Triton"
    if "thunder" in options.jit_backend:
        return "cannot be traced by Thunder"
    if options.cuda_graphs:
        return "builds masks that --cuda-graphs is not known to record"
    if getattr(text, "attention_dropout", 0) and not options.forward_only:
        return "has no dropout"
    for head_size in map(head_size_of, text.per_layer_config):
        if head_size not in FLEX_HEAD_SIZES:
            return f"does not suit heads of size {head_size}"
    return None


def choose_attention(options: Options) -> str:
    """SDPA if the model has it, or else the fastest that is right for the job."""
    if options.sdpa_backend != "auto":  # That asks for SDPA.
        return "sdpa"
    try:
        config, _ = load_config(options)
    except InputError:  # The run meets this again and reports it, once all its ranks can hear.
        return "sdpa"
    if builds_with("sdpa", config, options) or not builds_with("eager", config, options):
        return "sdpa"
    reason = why_not_flex(config, options)
    attention = "eager" if reason else "flex_attention"
    causes = f"has no SDPA, and flex_attention {reason}" if reason else "has no SDPA"
    logger.info(f"Taking --attn-implementation {attention}: {options.model} {causes}.")
    return attention
