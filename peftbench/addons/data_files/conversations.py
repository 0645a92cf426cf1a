"""Chat messages, or a prompt and its completion, as token ids. `~id` marks a token that is not a target."""

import bisect
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from peftbench.core.errors import first_line

from .common import BadData

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
MARKS_ASSISTANT = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
STUB_CHARACTERS = 16  # What is kept of a message that lies beyond the cut.

Chat = list[dict[str, Any]]


def blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def not_messages(value: Any, where: str) -> BadData:
    message = f"{where} has {value!r:.60}, where chat messages are expected."
    return BadData(f'{message} Give a list of {{"role": text, "content": text}}, or check --dataset-column.')


def as_message(item: Any) -> dict[str, Any] | None:
    """With a `role` and a `content`, also where ShareGPT has `from` and `value`. None if it is no message."""
    if not isinstance(item, dict) or item.keys().isdisjoint({"content", "value", "tool_calls"}):
        return None
    message = {key: part for key, part in item.items() if part is not None}  # Parquet fills absent keys with null.
    speaker = message.get("from")
    role = message.pop("role", None) or SHAREGPT_ROLES.get(str(speaker), speaker)
    content = message.pop("content", message.get("value", ""))
    if not (isinstance(role, str) and isinstance(content, str)):
        return None
    return message | {"role": role, "content": content}


def messages_of(value: Any, where: str) -> Chat | None:
    """The messages as templates expect them, or None if one is blank. A system message or a tool call may be."""
    if not isinstance(value, list):
        raise not_messages(value, where)
    chat = []
    for item in value:
        message = as_message(item)
        if message is None:
            raise not_messages(value if item is None else item, where)
        if blank(message["content"]) and message["role"] != "system" and not message.get("tool_calls"):
            return None
        chat.append(message)
    return chat


def apply_template(chat: Chat, tokenizer: Any, where: str, **settings: bool) -> Any:
    if not tokenizer.chat_template:
        message = f"{where} holds chat messages, and the tokenizer {tokenizer.name_or_path} has no chat template."
        raise BadData(f"{message} Name one that has with --tokenizer, such as that of the model's instruct version.")
    try:
        if settings["tokenize"] and MARKS_ASSISTANT.search(tokenizer.get_chat_template()):
            settings["return_assistant_tokens_mask"] = True
        return tokenizer.apply_chat_template(chat, tokenizer_kwargs={"verbose": False}, **settings)
    except Exception as error:  # A template can raise anything.
        message = f"{where} fails in the tokenizer's chat template: {first_line(error)}."
        raise BadData(f"{message} Correct the messages, or name another template with --tokenizer.") from error


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """That of the longest start that they have in common."""
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(ends, False, key=lambda end: one[:end] != other[:end])


def enough_characters(limit: int) -> int:
    """As a rule, that many give far more than `limit` tokens."""
    return max(32 * limit, 2**16)


def start_of(text: str, tokenizer: Any, limit: int | None) -> str:
    """Of a very long text, a start that has the same first `limit` tokens, since it ends far beyond them."""
    if limit is None:
        return text
    end = enough_characters(limit)
    while end < len(text) and len(tokenizer(text[:end], verbose=False)["input_ids"]) <= 2 * limit:
        end *= 4
    return text[:end]


def split_tokens(text: str, boundary: int, tokenizer: Any, special: bool) -> tuple[list[int], list[int]]:
    """The tokens of `text` that end by character `boundary`, and the rest, which get one that straddles it."""
    settings = {"add_special_tokens": special, "verbose": False}
    if getattr(tokenizer, "is_fast", False):
        encoded = tokenizer(text, return_offsets_mapping=True, **settings)
        ids = encoded["input_ids"]
        ends = [end for _, end in encoded["offset_mapping"]]
        cut = next((index for index, end in enumerate(ends) if end > boundary), len(ids))
    else:  # With no offsets, the prompt's tokens are those that it also has alone.
        ids = tokenizer(text, **settings)["input_ids"]
        prompt_ids = tokenizer(text[:boundary], **settings)["input_ids"]
        cut = shared_length(ids, prompt_ids)
    return ids[:cut], ids[cut:]


def split_text_pair(
    prompt: str, completion: str, tokenizer: Any, limit: int | None = None
) -> tuple[list[int], list[int]]:
    """The ids of each. The completion's end in exactly one EOS."""
    text = start_of(prompt + completion, tokenizer, limit)
    prompt_ids, completion_ids = split_tokens(text, len(prompt), tokenizer, special=True)
    while completion_ids and completion_ids[-1] == tokenizer.eos_token_id:
        completion_ids.pop()
    return prompt_ids, [*completion_ids, tokenizer.eos_token_id]


def split_chat_pair(
    prompt: Chat, completion: Chat, tokenizer: Any, where: str, limit: int | None = None
) -> tuple[list[int], list[int]]:
    """The ids of each, in the chat template. The completion's get an EOS if the template gives them none."""
    text = apply_template(prompt + completion, tokenizer, where, tokenize=False)
    prompt_text = apply_template(prompt, tokenizer, where, tokenize=False, add_generation_prompt=True)
    boundary = shared_length(prompt_text, text)  # A generation prompt may add text, such as <think>.
    question = prompt[-1]["content"].strip()
    if question in prompt_text and question not in text[:boundary]:
        message = f"{where} has a prompt that the chat template writes differently once the completion follows."
        raise BadData(f"{message} Join the two in one `messages` column.")
    prompt_ids, completion_ids = split_tokens(start_of(text, tokenizer, limit), boundary, tokenizer, special=False)
    if tokenizer.eos_token_id not in completion_ids:
        completion_ids.append(tokenizer.eos_token_id)
    return prompt_ids, completion_ids


def encode_pair(prompt: Any, completion: Any, tokenizer: Any, where: str, limit: int | None = None) -> list[int] | None:
    if isinstance(prompt, str) and isinstance(completion, str):
        prompt_ids, completion_ids = split_text_pair(prompt, completion, tokenizer, limit)
    elif isinstance(prompt, list) and isinstance(completion, list):
        prompt_chat = messages_of(prompt, where)
        completion_chat = messages_of(completion, where)
        if not (prompt_chat and completion_chat):
            return None
        prompt_ids, completion_ids = split_chat_pair(prompt_chat, completion_chat, tokenizer, where, limit)
    else:
        message = f"{where} has the prompt {prompt!r:.40} and the completion {completion!r:.40}."
        raise BadData(f"{message} Make both text, or both lists of messages.")
    if tokenizer.eos_token_id is None:
        raise BadData(f"{where} needs an EOS token, which the tokenizer lacks. Name another with --tokenizer.")
    bos = tokenizer.bos_token_id
    while prompt_ids[:2] == [bos, bos]:  # The text has its own, and the tokenizer adds one.
        del prompt_ids[0]
    return [~token for token in prompt_ids] + completion_ids


def shorter_chats(chat: Chat, characters: int) -> Iterator[Chat]:
    """Its first messages, up to that much content: with the last two messages, and then with all. Those are cut too."""
    first: Chat = []
    for message in chat:
        if characters <= 0:
            break
        first.append(message | {"content": message["content"][: characters + STUB_CHARACTERS]})
        characters -= len(message["content"])
    later = [message | {"content": message["content"][:STUB_CHARACTERS]} for message in chat[len(first) :]]
    yield first + later[-2 - len(later) % 2 :]  # An even number goes, so that the roles still take turns.
    yield first + later


def start_of_chat(chat: Chat, tokenizer: Any, where: str, limit: int | None) -> Chat:
    """Of a very long chat, a shorter one with the same first `limit` tokens.

    A template may write a turn by what ends it or follows it, so the shorter one must be seen to begin alike.
    """
    if limit is None or sum(len(message["content"]) for message in chat) <= 2 * enough_characters(limit):
        return chat
    start = start_of(apply_template(chat, tokenizer, where, tokenize=False), tokenizer, limit)
    for shorter in shorter_chats(chat, len(start)):
        with contextlib.suppress(BadData):  # The template refuses what is left.
            if apply_template(shorter, tokenizer, where, tokenize=False).startswith(start):
                return shorter
    return chat


def encode_messages(messages: Any, tokenizer: Any, where: str, limit: int | None = None) -> list[int] | None:
    """Every token is a target, unless the template marks the assistant's."""
    chat = messages_of(messages, where)
    if chat is None:
        return None
    chat = start_of_chat(chat, tokenizer, where, limit)
    encoded = apply_template(chat, tokenizer, where, tokenize=True, return_dict=True)
    ids = encoded["input_ids"]
    targets = encoded.get("assistant_masks", [1] * len(ids))
    if not any(targets):
        return None
    return [token if is_target else ~token for token, is_target in zip(ids, targets, strict=True)]


def encode_conversation(values: list[Any], tokenizer: Any, where: str, limit: int | None = None) -> list[int] | None:
    """The ids of `[messages]` or `[prompt, completion]`, or None for a row that is blank or has no target.

    With a `limit`, only that many at the start are sure to be right. A longer row still gives more than that.
    """
    if any(map(blank, values)):
        return None
    if len(values) == 2:
        prompt, completion = values
        return encode_pair(prompt, completion, tokenizer, where, limit)
    return encode_messages(values[0], tokenizer, where, limit)
