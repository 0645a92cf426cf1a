"""The errors of a run, and the wording of those that libraries raise."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator


class InputError(Exception):
    """The options or the input cannot be used. The message gives the cause and the remedy."""


class CompileError(RuntimeError):
    """The backend did not compile all that it should have. The message gives the cause and the remedy."""


class RankFailure(RuntimeError):
    """What the watchdog found. The rank is None if no single one is to blame."""

    def __init__(self, rank: int | None, message: str, died: bool = False) -> None:
        super().__init__(message)
        self.rank = rank
        self.died = died


def first_line(error: BaseException) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    if first.rstrip().endswith((":", "(")):  # The sentence goes on.
        first = " ".join(" ".join([first, *rest]).split())
    return first.rstrip(". ")[:400]


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then each one that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def explain_source_error(error: BaseException) -> str:
    """The cause and the remedy, when a model, tokenizer or data set cannot be read."""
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


def death_text(code: int | None) -> str:
    """How a process ended, from its exit code if that is known."""
    if code is None:
        return "Killed or crashed, which the launcher's log may explain. SIGKILL often means no host memory is left."
    if code >= 0:
        return f"Exited with status {code} before the run was over. Look above for its output."
    if -code == signal.SIGKILL:
        return "Killed by SIGKILL. That often means no host memory is left; see dmesg."
    names = {int(known): known.name for known in signal.Signals}
    return f"Killed by {names.get(-code, f'signal {-code}')}. Look above for why."
