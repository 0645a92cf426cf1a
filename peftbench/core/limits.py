"""The sizes past which a job is refused. They are well above real use, and catch a slip before it eats the machine."""

from __future__ import annotations

from collections.abc import Iterator

from .flags import flag_name
from .options import Options

MOST_LAYERS = 2**10
MOST_RANKS = 2**14
MOST_STEPS = 10**12
MOST_ROWS_IN_STEP = 2**20  # Of one rank. A step's batches are all collated before it begins.
MOST_TOKENS_IN_STEP = 2**26
FLAG_LIMITS = {
    "fixed_num_hidden_layers": MOST_LAYERS,
    "lora_rank": 2**16,
    "seq_length": 2**22,
    "devices": MOST_RANKS,
    "simulate_world_size": MOST_RANKS,
    "prefetch": MOST_LAYERS,
    "max_steps": MOST_STEPS,
    "save_every": MOST_STEPS,
}


def limit_faults(options: Options) -> Iterator[str]:
    for name, limit in FLAG_LIMITS.items():
        value = getattr(options, name)
        if value is not None and value > limit:
            yield f"{flag_name(name)} {value} is past the limit of {limit:,}. Lower it."
    rows = options.mbs * options.grad_acc_steps
    tokens = rows * options.seq_length
    if rows > MOST_ROWS_IN_STEP:
        yield (
            f"--mbs {options.mbs} and --grad-acc-steps {options.grad_acc_steps} give a rank's step more rows than "
            f"the limit of {MOST_ROWS_IN_STEP:,}. Lower one."
        )
    elif tokens > MOST_TOKENS_IN_STEP:
        yield (
            f"a rank's step has {tokens:,} tokens, past the limit of {MOST_TOKENS_IN_STEP:,}. "
            "Lower --mbs, --grad-acc-steps or --seq-length."
        )
