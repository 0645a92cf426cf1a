"""Ways to store a frozen weight in fewer bits. Each is an add-on that follows one protocol."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..addon_loader import addons_in_use, load_addon
from ..compat.peft import import_bitsandbytes_offline
from ..flags import Json
from ..options import Options
from .structure import find_blocks

STORAGE_ADDONS = ("quantise", "fp8")  # Each has a module `storage`, with a STORAGE.


class Storage(Protocol):
    """Its tensors are parameters with a row for each of the weight's, so FSDP2 shards them and they count as bytes."""

    name: str  # The key of its cost in a result's `check`.
    rounds_activations: bool  # If not, a float model with the same rounded weights is an exact reference.
    checked_layers: int | None  # Over more layers, its own rounding would hide a fault from the check.

    def convert(self, model: Any, blocks: list[nn.Module]) -> None:
        """Replace frozen layers of a meta model that has its adapters. Raises InputError if it does not suit."""

    def is_converted(self, layer: nn.Module) -> bool: ...

    def encode(self, layer: Any, whole: Any, rows: slice, device: torch.device) -> dict[str, Tensor]:
        """Those rows of each of the layer's tensors, by name. `whole` is the float weight, or a lazy slice of it."""

    def count(self, model: nn.Module) -> dict[str, int]:
        """For the result's `model`: how many weights are stored this way."""

    def teach_thunder(self) -> None:
        """Register its operators with Thunder. Raises InputError if Thunder cannot trace it."""

    def round_reference(self, model: Any) -> None:
        """Give the check's float model the values that it should be compared at."""

    def widen(self, loss_bound: float, bounds: dict[str, float]) -> tuple[float, dict[str, float]]:
        """The check's bounds, from those of a float model."""

    def cost(self, loss_error: float, errors: list[float], layers: int, warn: Callable[[str, str], None]) -> Json:
        """What its rounding does, for the result. With a `loss_bound`, the check fails beyond that."""


def storage_for(options: Options) -> Storage | None:
    for name, flag in addons_in_use(options).items():
        if name in STORAGE_ADDONS:
            import_bitsandbytes_offline()
            return load_addon(f"{name}.storage", flag).STORAGE
    return None


def quantised(model: Any, options: Options) -> Any:
    """Convert the meta model's frozen layers, if the job asks for that and they are not converted yet.

    `materialise` fills them, so no float copy of the model ever exists.
    """
    storage = storage_for(options)
    if storage and not any(map(storage.is_converted, model.modules())):
        storage.convert(model, find_blocks(model))
    return model
