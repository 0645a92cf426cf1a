"""NF4 as a way to store a run's frozen weights. The protocol is `Storage`, in the core."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import Nf4Linear, convert, count, round_weights, teach_thunder

LOSS_TOLERANCE = 0.25  # Against the weights before they were rounded to four bits.


class Nf4Storage:
    name = "nf4"
    rounds_activations = False
    checked_layers = None

    def convert(self, model: Any, blocks: list[nn.Module]) -> None:
        convert(model)

    def is_converted(self, layer: nn.Module) -> bool:
        return isinstance(layer, Nf4Linear)

    def encode(self, layer: Nf4Linear, whole: Any, rows: slice, device: torch.device) -> dict[str, Tensor]:
        return layer.to_nf4(whole, rows, device)

    def count(self, model: nn.Module) -> dict[str, int]:
        return {"parameters_quantised": count(model)}

    def teach_thunder(self) -> None:
        teach_thunder()

    def round_reference(self, model: Any) -> None:
        round_weights(model)

    def widen(self, loss_bound: float, bounds: dict[str, float]) -> tuple[float, dict[str, float]]:
        """The reference has the same rounded weights, so no more is allowed than of a float model."""
        return loss_bound, bounds

    def cost(
        self, loss_error: float, errors: list[float], layers: int, warn: Callable[[str, str], None]
    ) -> dict[str, Any]:
        return {"loss_error": loss_error, "loss_bound": LOSS_TOLERANCE, "median_error": statistics.median(errors)}


STORAGE = Nf4Storage()
