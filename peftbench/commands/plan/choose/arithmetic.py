"""A model's FLOPs, split by the kind of kernel that runs them, since each kind has a speed of its own."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from peftbench.core.model.config import head_size_of
from peftbench.core.model.describe import Blueprint
from peftbench.core.model.experts import active_experts, routed_experts
from peftbench.core.model.flops import Flops
from peftbench.core.model.structure import delta_rule_layers, find_blocks
from peftbench.core.options import Options

from ..planner import recomputed_share

WIDEST_FLASH_HEAD = 256
FP8_GAIN = 1282 / 718  # The TFLOP/s of one large product on an H100, in FP8 and in bfloat16.


@dataclass(frozen=True)
class Arithmetic:
    flops: Flops
    forward: Flops
    head_weights: int
    expert_weights: float  # Those that a token meets.
    has_expert_adapters: bool
    layers: int
    head_sizes: list[int]  # Of each layer that has softmax attention.
    trainable_bytes: int

    def per_token(self, job: Options, lengths: np.ndarray) -> dict[str, float]:
        """With recomputation. `lengths` are those over which attention runs: of documents, or of padded rows."""
        recomputed = recomputed_share(job, self.layers)
        a_weight = 2 if job.forward_only else 6 if job.method == "full" else 4
        head = a_weight * self.head_weights
        experts = (a_weight + 2 * recomputed) * self.expert_weights
        blocks = self.flops.matmuls - head + recomputed * (self.forward.matmuls - 2 * self.head_weights) - experts
        if self.has_expert_adapters and job.kernels != "fused" and not job.forward_only:
            experts += 2 * self.expert_weights  # peft merges them into the weights, which then need a gradient.
        flops: dict[str, float] = defaultdict(float)
        flops["matmuls"] = head + blocks / (FP8_GAIN if job.fp8 else 1)
        flops["experts"] = experts
        kept = (job.keep_attention_blocks or self.layers) / self.layers if job.keep_attention else 0
        again = 1 + max(recomputed - kept, 0) / 3  # The forward pass is a third of attention's FLOPs.
        flops["flash_attention"] = again * self.flops.recurrence
        distinct, repeats = np.unique(lengths, return_counts=True)
        layers = Counter(zip(self.flops.layer_costs(), self.flops.windows, self.head_sizes, strict=True))
        for (cost, window, head_size), count in layers.items():
            kernel = attention_kernel(job, window, head_size)
            one_layer = Flops(0, cost, [None if kernel == "masked_attention" else window])
            mean = np.average([one_layer.per_token(length) for length in distinct], weights=distinct * repeats)
            flops[kernel] += again * count * float(mean)
        return flops


def attention_kernel(job: Options, window: int | None, head_size: int) -> str:
    has_window = window is not None and window < job.seq_length
    is_stock = job.kernels != "fused" and not job.packing
    if is_stock and (head_size > WIDEST_FLASH_HEAD or (has_window and job.attn_implementation == "sdpa")):
        return "masked_attention"
    if job.packing or has_window or head_size > WIDEST_FLASH_HEAD or job.attn_implementation != "sdpa":
        return "flash_attention"
    return "attention"


def arithmetic_of(blueprint: Blueprint) -> Arithmetic | None:
    """None if the model's FLOPs are unknown."""
    if not (isinstance(blueprint.flops, Flops) and isinstance(blueprint.forward_flops, Flops)):
        return None
    model = blueprint.model
    text = model.config.get_text_config()
    blocks = find_blocks(model)
    pairs = zip(blocks, text.per_layer_config, strict=True)
    return Arithmetic(
        blueprint.flops,
        blueprint.forward_flops,
        head_weights=text.vocab_size * text.hidden_size,
        expert_weights=active_expert_weights(blueprint),
        has_expert_adapters=any("experts." in name for name in blueprint.section["adapted_layers"]),
        layers=len(blocks),
        head_sizes=[head_size_of(layer) for block, layer in pairs if not delta_rule_layers(block)],
        trainable_bytes=sum(weight.nbytes for weight in model.parameters() if weight.requires_grad),
    )


def active_expert_weights(blueprint: Blueprint) -> float:
    """By the config, since the experts' own tensors may be quantised."""
    model = blueprint.model
    stacks = routed_experts(model)
    if not stacks:
        return 0
    text = model.config.get_text_config()
    width = getattr(text, "moe_intermediate_size", None) or text.intermediate_size
    return len(stacks) * (active_experts(text) or 0) * 3 * text.hidden_size * width
