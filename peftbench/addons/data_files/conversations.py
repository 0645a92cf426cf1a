"""Chat messages, or a prompt and its completion, as token ids. `~id` marks a token that is not a target."""

import re
from collections.abc import Sequence
from typing import Any

from .common import BadData

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
MARKS_ASSISTANT = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")

Chat = list[dict[str, Any]]


def blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def messages_of(value: Any, where: str) -> Chat | None:
    """The messages as templates expect them, or None if one is blank. A system message or a tool call may be."""
    chat = []
    for item in value if isinstance(value, list) else [None]:
        given = item if isinstance(item, dict) else {}
        message = {key: part for key, part in given.items() if part is not None}  # Parquet fills absent keys with null.
        role = message.pop("role", None) or SHAREGPT_ROLES.get(str(message.get("from")), message.get("from"))
        content = message.pop("content", message.get("value", ""))
        has_content = given.keys() & {"content", "value", "tool_calls"}
        if not (isinstance(role, str) and isinstance(content, str) and has_content):
            found = f"{where} has {value if item is None else item!r:.60}, where chat messages are expected."
            raise BadData(f'{found} Give a list of {{"role": text, "content": text}}, or check --dataset-column.')
        if blank(content) and role != "system" and not message.get("tool_calls"):
            return None
        chat.append(message | {"role": role, "content": content})
    return chat


def apply_template(chat: Chat, tokenizer: Any, where: str, **how: bool) -> Any:
    if not tokenizer.chat_template:
        message = f"{where} holds chat messages, and the tokenizer {tokenizer.name_or_path} has no chat template."
        raise BadData(f"{message} Name one that has with --tokenizer, such as that of the model's instruct version.")
    try:
        if how["tokenize"] and MARKS_ASSISTANT.search(tokenizer.get_chat_template()):
            how["return_assistant_tokens_mask"] = True
        return tokenizer.apply_chat_template(chat, tokenizer_kwargs={"verbose": False}, **how)
    except Exception as error:  # A template can raise anything.
        message = f"{where} fails in the tokenizer's chat template: {str(error).rstrip('.')}."
        raise BadData(f"{message} Correct the messages, or name another template with --tokenizer.") from error


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def split_tokens(text: str, boundary: int, tokenizer: Any, special: bool) -> tuple[list[int], list[int]]:
    """The tokens of `text` that end by character `boundary`, and the rest, which get one that straddles it."""
    how = {"add_special_tokens": special, "verbose": False}
    if getattr(tokenizer, "is_fast", False):
        encoded = tokenizer(text, return_offsets_mapping=True, **how)
        ids, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
        cut = next((index for index, end in enumerate(ends) if end > boundary), len(ids))
    else:  # With no offsets, the prompt's tokens are those that it also has alone.
        ids = tokenizer(text, **how)["input_ids"]
        cut = shared_length(ids, tokenizer(text[:boundary], **how)["input_ids"])
    return ids[:cut], ids[cut:]


def encode_pair(prompt: Any, completion: Any, tokenizer: Any, where: str) -> list[int] | None:
    eos = tokenizer.eos_token_id
    if isinstance(prompt, str) and isinstance(completion, str):
        before, after = split_tokens(prompt + completion, len(prompt), tokenizer, special=True)
        while after[-1:] == [eos]:
            after.pop()
        ended = False
    elif isinstance(prompt, list) and isinstance(completion, list):
        asked, answer = messages_of(prompt, where), messages_of(completion, where)
        if not (asked and answer):
            return None
        text = apply_template(asked + answer, tokenizer, where, tokenize=False)
        start = apply_template(asked, tokenizer, where, tokenize=False, add_generation_prompt=True)
        shared = text[: shared_length(start, text)]  # A generation prompt may add text, such as <think>.
        if asked[-1]["content"].strip() in start and asked[-1]["content"].strip() not in shared:
            message = f"{where} has a prompt that the chat template writes differently once the completion follows."
            raise BadData(f"{message} Join the two in one `messages` column.")
        before, after = split_tokens(text, len(shared), tokenizer, special=False)
        ended = eos in after
    else:
        message = f"{where} has the prompt {prompt!r:.40} and the completion {completion!r:.40}."
        raise BadData(f"{message} Make both text, or both lists of messages.")
    if eos is None:
        raise BadData(f"{where} needs an EOS token, which the tokenizer lacks. Name another with --tokenizer.")
    while before[:2] == [tokenizer.bos_token_id] * 2:
        del before[0]
    return [~token for token in before] + after + ([] if ended else [eos])


def encode_conversation(values: list[Any], tokenizer: Any, where: str) -> list[int] | None:
    """The ids of `[messages]` or `[prompt, completion]`, or None for a row that is blank or has no target."""
    if any(map(blank, values)):
        return None
    if len(values) == 2:
        return encode_pair(values[0], values[1], tokenizer, where)
    if (chat := messages_of(values[0], where)) is None:
        return None
    encoded = apply_template(chat, tokenizer, where, tokenize=True, return_dict=True)
    ids = encoded["input_ids"]
    targets = encoded.get("assistant_masks", [1] * len(ids))
    return [token if target else ~token for token, target in zip(ids, targets, strict=True)] if any(targets) else None
