"""FP8 as a way to store a run's frozen weights. The protocol is `Storage`, in the core."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from peftbench.core.errors import InputError

from . import Fp8Linear, apply, matmuls

LEEWAY = 16  # Times the check's bounds for bfloat16, which has four more bits.
TOLERANCE = 0.75  # The most that a tensor's bound may come to. A gradient that is missing has an error of 1.
FAR_OFF = 0.25  # A median error above this gets a warning.


class Fp8Storage:
    name = "fp8"
    rounds_activations = True
    checked_layers = 2

    def convert(self, model: Any, blocks: list[nn.Module]) -> None:
        try:
            apply(blocks)
        except ValueError as error:
            raise InputError(f"--fp8 does not suit. {error}. Drop it.") from error

    def is_converted(self, layer: nn.Module) -> bool:
        return isinstance(layer, Fp8Linear)

    def encode(self, layer: Fp8Linear, whole: Any, rows: slice, device: torch.device) -> dict[str, Tensor]:
        has_rows = bool(range(layer.out_features)[rows])  # A lazy slice of a file cannot be empty.
        weight = whole[rows] if has_rows else torch.empty(0, layer.in_features)
        values, scales = matmuls.quantise_weight(weight.to(device))
        return {"weight": values, "weight_scale": scales}

    def count(self, model: nn.Module) -> dict[str, int]:
        layers = [layer for layer in model.modules() if isinstance(layer, Fp8Linear)]
        return {"parameters_fp8": sum(layer.weight.numel() for layer in layers)}

    def teach_thunder(self) -> None:
        raise InputError("Thunder cannot trace --fp8. Use --jit-backend eager or inductor.")

    def round_reference(self, model: Any) -> None:
        """The reference keeps its exact weights. Rounding them would still leave the activations' error."""

    def widen(self, loss_bound: float, bounds: dict[str, float]) -> tuple[float, dict[str, float]]:
        return LEEWAY * loss_bound, {name: min(LEEWAY * bound, TOLERANCE) for name, bound in bounds.items()}

    def cost(
        self, loss_error: float, errors: list[float], layers: int, warn: Callable[[str, str], None]
    ) -> dict[str, Any]:
        median = statistics.median(errors)
        if median > FAR_OFF:
            warn(
                "fp8_far_off",
                f"Over {layers} layers, --fp8 puts the median tensor {median:.0%} off. Before you train with it, "
                "compare loss curves with and without it, on the real weights and data.",
            )
        return {
            "loss_error": loss_error,
            "median_tensor_error": median,
            "worst_tensor_error": max(errors),
            "layers": layers,
        }


STORAGE = Fp8Storage()
