"""A checkpoint that keeps attention's output, whose second computation grows with the square of a row's length."""

import re
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

# SDPA's kernels, flash attention with a window or with sinks, and the operators for packed rows.
ATTENTION = re.compile(r"scaled_dot_product|flash_attention|varlen")


def policy(_context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if ATTENTION.search(str(operator)) else CheckpointPolicy.PREFER_RECOMPUTE


def contexts() -> Any:
    """The `context_fn` of torch's `checkpoint`."""
    return create_selective_checkpoint_contexts(policy)
