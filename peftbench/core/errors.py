"""Errors."""

from __future__ import annotations

import re
from collections.abc import Iterator


class InputError(Exception):
    """The options or the input cannot be used. The message gives the cause and the remedy."""


class CompileError(RuntimeError):
    """The backend did not compile all that it should have. The message gives the cause and the remedy."""


def first_line(error: BaseException) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    if first.rstrip().endswith((":", "(")):  # The sentence goes on.
        first = " ".join(" ".join([first, *rest]).split())
    return first.rstrip(". ")[:400]


def explain_source_error(error: BaseException) -> str:
    kinds = " ".join(kind.__name__ for cause in causes(error) for kind in type(cause).__mro__)
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository. Read that code, then pass --trust-remote-code."
    if re.search("JSON parse error|JSON document stream", str(error)):
        return "it is not valid JSON Lines. Each line must be one whole object, with no comment or trailing comma."
    if "GatedRepoError" in kinds:
        return "it is gated. Accept its licence on the hub, and log in with `hf auth login`."
    if re.search("RepositoryNotFoundError|DatasetNotFoundError", kinds):
        return "it is neither a local path nor on the hub. Check the spelling; if it is private, run `hf auth login`."
    if re.search("LocalEntryNotFoundError|ConnectError|ConnectionError|OfflineMode|Timeout", kinds):
        return "it is not cached, and the hub cannot be reached. Check the network and HF_HUB_OFFLINE, or give a path."
    return f"{first_line(error)}. Check the name and the files."


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
