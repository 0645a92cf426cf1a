import json
import sys
import threading

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers
from harness import codes, options_for
from hypothesis import given
from hypothesis import strategies as st
from reference import small_config, write_rows

from peftbench.core.data.batches import Data
from peftbench.core.data.load import load_data
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.model.config import load_config
from peftbench.core.parallel.world import World

LINES = ["the cat sat", "the dog sat on the cat", "naïve cat"]
WORDS = ["<unk>", "the", "cat", "sat", "dog", "on", "naïve"]
IDS = [[1, 2, 3], [1, 4, 3, 5, 1, 2], [6, 2]]
CHAT = {"eos_token": "on", "chat_template": "{% for m in messages %}{{ m.content }} on {% endfor %}"}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with-tokenizer")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", **CHAT).save_pretrained(folder)
    small_config("llama").save_pretrained(folder)
    return folder


def load(flags):
    options = options_for(flags)
    report = new_report(options)
    return load_data(load_config(options)[0], options, report), report.result


def json_lines(column):
    return "".join(json.dumps({"id": 7, column: line}) + "\n" for line in LINES)


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.txt", "\n".join(LINES), ""),
        ("a[1].TXT", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n", ""),
        ("a.jsonl", json_lines("text"), ""),
        ("a.jsonl", json_lines("body"), "--dataset-column body"),
        ("a.json", json.dumps([{"content": line} for line in LINES]), ""),
        ("a.jsonl", json_lines("Content"), ""),
        ("a.jsonl", json_lines("Body"), "--dataset-column body"),
        ("a.csv", "id;Content\r\n;\r\n" + "".join(f"007;{line}\r\n" for line in LINES), ""),
    ],
)
@pytest.mark.parametrize("lone", [False, True])
def test_files_give_the_tokenizers_ids(name, text, flags, lone, model, tmp_path, monkeypatch):
    if lone:
        monkeypatch.setitem(sys.modules, "peftbench.addons.data_files", None)
    (tmp_path / name).write_bytes(text.encode())
    if lone and name == "a.csv":
        with pytest.raises(InputError, match="needs an add-on"):
            load(f"--model {model} --dataset {tmp_path / name}")
        return
    data, result = load(f"--model {model} --dataset {tmp_path / name} {flags}")
    assert [document.tolist() for document in data.documents] == IDS
    assert result["data"]["tokenizer"] == str(model)


def test_input_ids_and_random_tokens_need_no_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    pyarrow.parquet.write_table(pyarrow.table({"text": LINES, "input_ids": IDS}), tmp_path / "a.parquet")
    assert [document.tolist() for document in load(f"--dataset {tmp_path}/a.parquet")[0].documents] == IDS
    assert len(load("")[0].tokens(0)) == 32


@pytest.mark.parametrize(
    ("row", "flags", "labels"),
    [
        ({"prompt": "the cat", "completion": " sat", "id": "a"}, "", [-100, -100, 3, 5]),
        ({"Q": "the cat", "A": " sat"}, "--dataset-column q,a", [-100, -100, 3, 5]),
        ({"prompt": "the", "messages": [{"role": "user", "content": "the cat sat"}]}, "", [1, 2, 3, 5]),
        ({"input_ids": [1, 2, 3, 5], "labels": [-100, 2, -100, 5]}, "", [-100, 2, -100, 5]),
    ],
)
def test_only_completions_and_given_labels_are_targets(row, flags, labels, model, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    data, _ = load(f"--model {model} --dataset {tmp_path}/a.jsonl --var-seq-length {flags}")
    batch = next(data.step(0, World(0, 1, CPU)))
    assert (batch.input_ids.tolist(), batch.labels.tolist()) == ([[1, 2, 3, 5]], [labels])
    assert (batch.targets, batch.share) == (sum(label >= 0 for label in labels[1:]), 1)


def test_only_the_rows_that_the_run_needs_are_read_and_only_the_start_of_a_long_one(model, tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": "the cat " * 50_000}) + "\n") * 3 + "broken")
    call, sizes = transformers.PreTrainedTokenizerFast.__call__, []
    monkeypatch.setattr(
        transformers.PreTrainedTokenizerFast, "__call__", lambda s, t, **how: sizes.append(len(t)) or call(s, t, **how)
    )
    data, result = load(f"--model {model} --dataset {tmp_path}/a.jsonl --max-steps 3")
    assert [document.tolist() for document in data.documents] == [[1, 2] * 16] * 3
    assert (result["data"]["rows_truncated"], sizes) == (3, [2**16] * 3)


def test_batches_are_collated_ahead_and_the_wait_is_reported(bench, monkeypatch):
    collate, threads = Data.collate, []
    monkeypatch.setattr(Data, "collate", lambda *args: threads.append(threading.get_ident()) or collate(*args))
    result = bench("--max-steps 5")
    assert [thread == threading.get_ident() for thread in threads[:5]] == [True, False, False, False, False]
    assert 0 < result["timing"]["data_wait_seconds"] < result["timing"]["timed_wall_seconds"]


def test_a_data_set_folder_gives_its_split(model, tmp_path):
    write_rows(tmp_path / "train.jsonl", IDS[:1])
    write_rows(tmp_path / "test.jsonl", IDS[1:])
    data, _ = load(f"--model {model} --dataset {tmp_path} --dataset-split test")
    assert [document.tolist() for document in data.documents] == IDS[1:]


def test_without_a_tokenizer_gpt2s_is_used_with_a_warning(model, llama, tmp_path, monkeypatch):
    real = transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda name, **how: real(model if "gpt2" in name else name, **how),
    )
    (tmp_path / "a.txt").write_text(LINES[0])
    data, result = load(f"--model {llama} --dataset {tmp_path}/a.txt")
    assert (data.documents[0].tolist(), result["warnings"][0]["code"]) == (IDS[0], "fallback_tokenizer")
    _, result = load(f"--model {llama} --dataset {tmp_path}/a.txt --tokenizer {model}")
    assert codes(result) == ["data_repeats"]


def test_slots_tokens_and_targets(tmp_path, bench):
    result = bench(f"--dataset {write_rows(tmp_path / 'a.jsonl', [[0] * 10, [2] * 30])} --mbs 2")
    assert {(step["slots"], step["tokens"], step["targets"]) for step in result["steps"]} == {(64, 40, 38)}
    seconds = sum(step["seconds"] for step in result["steps"][2:])
    assert result["throughput"]["tokens_per_second_per_gpu"] == pytest.approx(80 / seconds)


def test_skipped_and_truncated_rows_are_counted_and_padding_is_reported(tmp_path, bench):
    file = write_rows(tmp_path / "a.jsonl", [[1, 2], [], None, [5], [3] * 40, [1, 2], [1, 2], [9] * 40])
    result = bench(f"--dataset {file}")
    assert [result["data"][key] for key in ("rows", "rows_skipped", "rows_truncated")] == [4, 3, 1]
    assert "mostly_padding" in codes(result)
    assert "mostly_padding" not in str(bench(f"--dataset {file} --var-seq-length")["warnings"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_in_the_file_is_dropped_by_its_mask_or_warned_of(side, model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<unk>", padding_side=side)
    rows = [dict(tokenizer(line, padding="max_length", max_length=40)) for line in LINES]
    for row in rows:
        row["labels"] = [token or -100 for token in row["input_ids"]]

    def read(*columns):
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({key: row[key] for key in columns}) for row in rows))
        data, result = load(f"--dataset {tmp_path}/a.jsonl --max-steps 3")
        return [document.tolist() for document in data.documents], codes(result)

    assert read("input_ids", "attention_mask", "labels") == (IDS, [])
    assert read("input_ids")[1] == ["data_looks_padded"]
    rows[1]["labels"] = [5] * 40
    assert read("input_ids", "attention_mask", "labels") == (IDS, ["labels_ignored"])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"input_ids": [1, 2]}\n{"input_ids": [1, 256]}\n', "Line 2 of"),
        ("a.jsonl", b'{"input_ids": [1, -100]}\n', "outside the model's vocabulary"),
        ("a.jsonl", b'{"input_ids": [1.5, 2]}\n', "not text or token ids"),
        ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1]}\n', "0 or 1 for each token"),
        ("a.jsonl", b'{"question": "a", "answer": "b"}\n', "one of: question, answer"),
        ("a.jsonl", b'{"text": "the cat"}\n{"text": "the', "not valid JSON Lines"),
        ("a.jsonl", b'{"text": "the cat"}\n{"text": "the\n', "not valid JSON Lines"),
        ("a.jsonl", b"", "is empty"),
        ("a.txt", b"\n\n", "no row of two tokens"),
        ("a.jsonl", b'{"text": "the \\u0000cat"}\n', "NUL"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [-100, -100]}\n', "with a target"),
        ("a.xlsx", b"PK", "cannot read .xlsx"),
        ("a.txt", None, "does not exist"),
    ],
)
def test_bad_data_is_refused_with_its_cause(name, content, words, model, tmp_path, bench):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = bench(f"--model {model} --dataset {tmp_path / name}")
    assert result["exit"] == 2
    assert words in result["error"]


def test_a_missing_table_is_not_sought_on_the_hub_and_tiny_takes_no_text(tmp_path, bench):
    assert "does not exist" in bench("--dataset absent.csv")["error"]
    (tmp_path / "a.txt").write_text(LINES[0])
    assert "choose a real model" in bench(f"--dataset {tmp_path}/a.txt")["error"]


@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(2, 70),
    st.sampled_from(["eager", "inductor"]),
    st.integers(0, 3),
)
def test_ranks_share_out_the_batch_that_one_rank_gets(ranks, mbs, accumulate, length, backend, step):
    def rows(batches):
        return sorted(row[row != -100].tolist() for batch in batches for row in batch.labels)

    job = f"--var-seq-length --seq-length {length} --jit-backend {backend} --max-steps 4"
    one, _ = load(f"{job} --mbs {ranks * mbs * accumulate}")
    many, _ = load(f"{job} --devices {ranks} --mbs {mbs} --grad-acc-steps {accumulate}")
    batches = [batch for rank in range(ranks) for batch in many.step(step, World(rank, ranks, CPU))]
    assert rows(batches) == rows(one.step(step, World(0, 1, CPU)))
    assert rows(batches) != rows(one.step(step + 1, World(0, 1, CPU)))
    assert sum(batch.share for batch in batches) == pytest.approx(1)
    assert len(many.widths) <= 4
    for batch in batches:
        assert batch.labels.shape[1] in (many.widths if backend == "inductor" else [max(batch.lengths)])
        assert batch.labels.shape[1] <= length
        assert batch.lengths == (batch.labels != -100).sum(1).tolist()


@pytest.mark.parametrize("first", ["5", ""])
def test_one_odd_row_does_not_choose_the_column(first, model, tmp_path):
    (file := tmp_path / "a.csv").write_text(f"id,product,review\n1,cat,{first}\n2,dog,the dog sat\n")
    with pytest.raises(InputError, match="one of: id, product, review"):
        load(f"--model {model} --dataset {file}")
    file.write_text(f"id,stars,review\n1,4,{first}\n2,,the dog sat\n")
    assert load(f"--model {model} --dataset {file}")[1]["data"]["column"] == "review"


def test_conversations_that_are_mostly_cut_get_a_warning(model, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "the cat ", "completion": "sat on the dog"}))
    found = [load(f"--model {model} --dataset {tmp_path}/a.jsonl --seq-length {n}")[1] for n in (4, 32)]
    assert ["answers_cut" in codes(result) for result in found] == [True, False]
