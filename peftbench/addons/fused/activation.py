"""The gated activations of today's MLPs and experts, as one formula with four constants."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Activation(NamedTuple):
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + shift)`.

    With a `limit`, gate is first clamped from above, and up from both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float | None = None
    shift: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        """In plain torch, for the probes that recognise it."""
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.slope * gate + self.cubic * gate**3) * (up + self.shift)

    def constants(self) -> dict[str, Any]:
        """As the kernels take it."""
        return {"SLOPE": self.slope, "CUBIC": self.cubic, "LIMIT": self.limit, "SHIFT": self.shift}


SWIGLU = Activation()
GEGLU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # GELU in its tanh form.


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The value, and its derivatives by gate and by up. The compiler drops what a kernel does not use."""
    if LIMIT is not None:
        gate_is_free = gate <= LIMIT
        up_is_free = tl.abs(up) <= LIMIT
        gate = tl.minimum(gate, LIMIT)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    if SHIFT != 0:
        up += SHIFT
    if CUBIC != 0:
        sigmoid = tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate))
        steepness = SLOPE + 3 * CUBIC * gate * gate
    else:
        sigmoid = tl.sigmoid(gate * SLOPE)
        steepness = SLOPE
    by_up = gate * sigmoid
    value = by_up * up
    by_gate = up * (sigmoid + by_up * (1 - sigmoid) * steepness)
    if LIMIT is not None:
        by_gate = tl.where(gate_is_free, by_gate, 0.0)
        by_up = tl.where(up_is_free, by_up, 0.0)
    return value, by_gate, by_up
