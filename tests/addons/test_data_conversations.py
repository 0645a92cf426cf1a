"""Chat messages, and prompts with their completions, as token ids."""

import pytest
import tokenizers
import transformers

from peftbench.addons.data_files import BadData, encode_conversation

WORDS = ["<eos>", "<bos>", "<unk>", "system", "user", "assistant", "the", "cat", "sat", "down", "think"]
TEMPLATE = "<bos>{% for m in messages %}{{ m.role }} BODY{% endfor %}{{ 'assistant ' if add_generation_prompt }}"
BODY = "{{ m.content }}<eos>"
PLAIN = TEMPLATE.replace("BODY", BODY)
MARKED = TEMPLATE.replace(
    "BODY", "{% if m.role == 'assistant' %}{% generation %}B{% endgeneration %}{% else %}B{% endif %}"
).replace("B", BODY)
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]


def make_tokenizer(template=None, adds="<bos> $A"):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=[("<eos>", 0), ("<bos>", 1)])
    special = {"eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)


def encoded(values, tokenizer):
    """The tokens as words, with ~ before one that is not a target."""
    ids = encode_conversation(values, tokenizer, "Line 7 of a")
    if ids is None:
        return None
    return " ".join(WORDS[token] if token >= 0 else f"~{WORDS[~token]}" for token in ids)


@pytest.mark.parametrize("offsets", [True, False])
@pytest.mark.parametrize("adds", ["<bos> $A", "<bos> $A <eos>"])
@pytest.mark.parametrize(
    "pair", [["the cat", " sat down"], ["the cat s", "at down"], ["<bos>the cat ", "sat down<eos>"]]
)
def test_only_the_completion_and_one_eos_are_targets(pair, adds, offsets, monkeypatch):
    tokenizer = make_tokenizer(adds=adds)
    monkeypatch.setattr(type(tokenizer), "is_fast", offsets)
    assert encoded(pair, tokenizer) == "~<bos> ~the ~cat sat down <eos>"


def test_messages_follow_the_template_with_one_bos():
    tokenizer = make_tokenizer(PLAIN)
    shared = [{"from": "human", "value": "the cat"}, {"from": "gpt", "value": "sat"}]
    assert encode_conversation([CHAT], tokenizer, "") == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert encoded([shared], tokenizer) == "<bos> user the cat <eos> assistant sat <eos>"
    assert encoded([[{"role": "system", "content": None}, *CHAT]], tokenizer).startswith("<bos> system <eos> user")


def test_a_template_that_marks_the_assistant_limits_the_targets():
    assert encoded([CHAT], make_tokenizer(MARKED)) == "~<bos> ~user ~the ~cat ~<eos> ~assistant sat <eos>"
    assert encoded([CHAT[:1]], make_tokenizer(MARKED)) is None


@pytest.mark.parametrize("template", [PLAIN, MARKED, PLAIN.replace("'assistant '", "'assistant think'")])
def test_a_prompt_and_completion_of_messages_split_after_the_generation_prompt(template):
    found = encoded([CHAT[:1], CHAT[1:]], make_tokenizer(template))
    assert found == "~<bos> ~user ~the ~cat ~<eos> ~assistant sat <eos>"


@pytest.mark.parametrize(
    "values", [[None], [[]], ["a", None], [" ", "a"], [[{"role": "user", "content": None}]], [CHAT, []]]
)
def test_blank_conversations_are_skipped(values):
    assert encoded(values, make_tokenizer(PLAIN)) is None


@pytest.mark.parametrize(
    ("values", "template", "words"),
    [
        ([CHAT], None, "no chat template.*--tokenizer"),
        ([CHAT], "{{ raise_exception('Roles must alternate') }}", "Roles must alternate.*--tokenizer"),
        (["the cat"], PLAIN, "chat messages are expected"),
        ([[{"role": "user", "text": "the cat"}]], PLAIN, "chat messages are expected"),
        ([[{"role": "user", "content": 7}]], PLAIN, "chat messages are expected"),
        (["the cat", CHAT], PLAIN, "both text, or both lists"),
        ([CHAT[:1], CHAT[1:]], "{{ messages | length }}" + PLAIN, "writes differently"),
    ],
)
def test_bad_conversations_are_refused_with_a_remedy(values, template, words):
    with pytest.raises(BadData, match=f"^Line 7 of a .*{words}"):
        encoded(values, make_tokenizer(template))


LONG = "the cat sat down " * 40_000
DROPS_THOUGHTS = PLAIN.replace("m.content", "m.content.split('think')[-1]")


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("values", "template", "is_cut_early"),
    [
        (["the cat", f" {LONG}"], None, True),
        ([LONG, "sat"], None, True),
        (["the", " " * 100_000 + LONG], None, True),
        ([CHAT[:1], [said("assistant", LONG)]], PLAIN, True),
        ([[CHAT[0], said("assistant", LONG), *CHAT]], MARKED, True),
        ([[said("user", "the cat " * 5), said("assistant", "sat down " * 50)] * 1500], MARKED, True),
        ([[CHAT[0], said("assistant", f"{LONG} think cat")]], DROPS_THOUGHTS, False),
    ],
    ids=["completion", "prompt", "spaces", "chat pair", "message", "many turns", "written by its end"],
)
def test_of_a_very_long_row_only_the_start_is_tokenised(values, template, is_cut_early):
    tokenizer = make_tokenizer(template)
    whole = encode_conversation(values, tokenizer, "Line 7 of a")
    start = encode_conversation(values, tokenizer, "Line 7 of a", 100)
    assert start[:101] == whole[:101]
    assert (len(start) < len(whole) / 3) == is_cut_early
