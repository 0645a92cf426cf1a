"""Says when the links limit a run, and which flags would help and fit."""

from __future__ import annotations

import itertools

from torch import Tensor

from ..derived import averages_after_backward, could_keep_gathered, rows_per_step, shard_count
from ..flags import Json
from ..options import UNSHARDED, Options, altered
from ..result import Report, Result
from ..text import size_text, those_that_apply, wiring_text
from .shards import kept_bytes, most_blocks_kept, tensor_bytes
from .traffic import bytes_sent, count_traffic

LINK_BOUND_SHARE = 0.5  # Of a step.
MAY_BE_HIDDEN_SHARE = 0.8  # Below this, a GPU may do all of its communication behind compute.
WORTH_TRYING_SHARE = 0.8  # Of the bytes that a token takes now.
UNUSABLE_SHARE = 0.05  # Of a device's memory, which the allocator cannot hand out.


def link_remedies(groups: list[list[Tensor]], o: Options, result: Result) -> dict[str, bool]:
    """The changes that would move fewer bytes for each token, and whether each should fit."""
    link = result["link"]
    assert link is not None
    memory = result["memory"]
    held = sum(memory["by_component"][f"{part}_bytes"] or 0 for part in ("weights", "gradients", "optimizer"))
    peak = memory["peak_allocated_bytes"] or memory["host_peak_bytes"] or 0
    spare = min(rank["spare_bytes"] for rank in link["ranks"])
    room = spare - UNUSABLE_SHARE * (peak + spare)
    adapts = "keep_gathered" in result["fast_extras"]  # --fast would keep fewer blocks, to make room for a change.
    yielding = kept_bytes(groups, o) if adapts else 0
    weights = tensor_bytes(itertools.chain(*groups))
    trainable = tensor_bytes(weight for group in groups for weight in group if weight.requires_grad)
    unsharded_state = weights if o.forward_only else weights + 3 * trainable  # With gradients and Adam's moments.
    has_buckets = o.strategy == "ddp" and not o.cuda_graphs
    accumulated = 0 if has_buckets or o.grad_acc_steps > 1 else 2 * trainable  # Perhaps in float32.
    if o.method == "full":
        accumulated //= shard_count(o)
    remedies = {}
    per_node = o.devices // link["nodes"]
    if 1 < per_node < shard_count(o):
        more_state = unsharded_state * (1 / per_node - 1 / shard_count(o))
        remedies[f"--shard-size {per_node} (gathers stay inside a node)"] = more_state <= room + yielding
    candidates: list[tuple[str, Json, float]] = [  # The flags, what they change, and the memory that they add.
        ("--strategy ddp", UNSHARDED | {"strategy": "ddp"}, unsharded_state - held),
        ("--no-reshard-after-forward", {"no_reshard_after_forward": True}, weights),
        (f"--grad-acc-steps {4 * o.grad_acc_steps}", {"grad_acc_steps": 4 * o.grad_acc_steps}, accumulated),
        (f"--mbs {2 * o.mbs}", {"mbs": 2 * o.mbs}, peak - held),
    ]
    if could_keep_gathered(o):
        blocks = most_blocks_kept(groups, o, room)
        candidates.append((f"--keep-gathered {blocks}", {"keep_gathered": blocks}, 0))
    if o.keep_gathered:
        candidates = [candidate for candidate in candidates if not candidate[1].get("no_reshard_after_forward")]
    for flags, changes, added in candidates:
        other = altered(o, **changes)
        available = max(room, 0)
        if yielding and other.keep_gathered and added > available:
            other.keep_gathered = most_blocks_kept(groups, o, available - added)
            available += yielding
        share = bytes_sent(count_traffic(groups, other)) / link["bytes_per_step"]
        share *= rows_per_step(o) / rows_per_step(other)
        if share < WORTH_TRYING_SHARE:
            remedies[f"{flags} ({share:.1%} of the bytes a token)"] = added <= available
    return remedies


def spread_of(values: list[float]) -> float:
    return 1 - min(values) / max(values)


def judge_links(groups: list[list[Tensor]], options: Options, report: Report) -> None:
    link = report.result["link"]
    if link is None:
        return
    step = report.result["throughput"]["step_median_seconds"]
    share = link["seconds_per_step"] / step
    link["share_of_step"] = share
    keys = ("seconds", "tokens", "matmul_flops_per_second")
    link["spread"] = {key: spread_of([rank[key] for rank in link["ranks"]]) for key in keys}
    if share <= LINK_BOUND_SHARE:
        return
    may_be_hidden = options.device == "cuda" and share < MAY_BE_HIDDEN_SHARE and not averages_after_backward(options)
    remedies = link_remedies(groups, options, report.result)
    fitting = those_that_apply(remedies)
    too_large = [flags for flags in remedies if flags not in fitting]
    sentences = [
        "The links limit this run, or come close to it." if may_be_hidden else "The links limit this run.",
        f"Each rank sends {size_text(link['bytes_per_step'])} a step ({wiring_text(link)}), which takes "
        f"{link['seconds_per_step']:.3g} s, or {share:.0%} of the {step:.3g} s step.",
        f"These should help and fit: {', '.join(fitting)}." if fitting else "No flag that would help fits.",
    ]
    if too_large:
        sentences.append(f"Too large for the memory: {', '.join(too_large)}.")
    report.warn("link_bound", " ".join(sentences))
