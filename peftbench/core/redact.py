"""Keeps the passwords and tokens of URLs out of logs, results and trackers."""

from __future__ import annotations

import re
from typing import Any

HIDDEN = "***"
URL_SECRETS = [
    # user:password@, up to the last @, since people leave / and @ unescaped. Path() makes one slash of the two.
    re.compile(r"(?<=\w)(://?[^\s/:@]*:)(?!\d+/)\S+(?=@)"),
    re.compile(r"(?<=\w)(://)[^\s/:@]+(?=@)"),  # A token in the user's place.
    re.compile(r"(?i)([?&][\w-]{0,40}(?:token|key|secret|password|signature|sig|credential)=)[^\s&'\"]+"),
]


def redacted(value: Any) -> Any:
    """A text, or a copy of some nested dicts and lists."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if isinstance(value, str):
        for pattern in URL_SECRETS:
            value = pattern.sub(rf"\g<1>{HIDDEN}", value)
    return value
