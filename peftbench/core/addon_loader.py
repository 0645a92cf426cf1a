"""Addon loader."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from .errors import InputError
from .options import EXTRAS


def load_addon(name: str, flag: str) -> Any:
    try:
        return importlib.import_module(f"peftbench.addons.{name}")
    except ImportError as error:
        extra = EXTRAS.get(name, "")
        raise InputError(
            f"{flag} needs an add-on: {error}. In peftbench's folder, run: pip install '.{extra}'"
        ) from error


@contextlib.contextmanager
def addon_errors(kind: type[Exception]) -> Iterator[None]:
    """An add-on has an exception of its own for bad input, whose message is ready for the user."""
    try:
        yield
    except kind as error:
        raise InputError(str(error)) from error
