"""Optional parts of a run. They take plain torch objects, and import neither the script nor a command."""

from typing import Any


def base_of(model: Any) -> Any:
    """The transformers model inside a peft model, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
