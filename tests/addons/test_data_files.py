"""The rows of local files, globs and folders."""

import csv
import gzip
import io
import itertools
import json
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import datasets
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peftbench.addons.data_files import BadData, records

TEXTS = ["naïve “cat”, 5 €", "NA", "007", "2024-01-02", 'two\nlines; "quoted"', " spaced "]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
MIB = 2**20


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def binary(kind, rows=ROWS):
    data = pyarrow.Table.from_pylist(rows)
    file = io.BytesIO()
    if kind == "parquet":
        pyarrow.parquet.write_table(data, file, use_dictionary=False, compression="none")
    else:
        with {"stream": pyarrow.ipc.new_stream, "file": pyarrow.ipc.new_file}[kind](file, data.schema) as writer:
            writer.write_table(data)
    return file.getvalue()


def read(source, split="train", column=None):
    """The rows, their places, and the codes of the warnings."""
    codes = []
    placed = list(records(str(source), split, column, lambda code, _: codes.append(code)))
    return [row for _, row in placed], [where for where, _ in placed], codes


@pytest.fixture(autouse=True)
def save(tmp_path, monkeypatch):
    """Writes a file into the working folder, with the network off."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))

    def write(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


# ---- Files -----------------------------------------------------------------------------------------------------------

CLEAN = {
    "a[1].TXT": ("\n".join(TEXTS[:4]), [{"text": text} for text in TEXTS[:4]]),
    "a.jsonl": (json_lines(), ROWS),
    "a.json": (json.dumps(ROWS, indent=1, ensure_ascii=False), ROWS),
    "a.csv": (table(), ROWS),
    "a.tsv": (table(delimiter="\t"), ROWS),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_line_ends_and_gzip_give_the_same_rows(name, encoding, save):
    text, rows = CLEAN[name]
    codes = ["encoding_guessed"] if encoding in ("utf-16-le", "utf-16-be", "cp1252") else []
    for end in "\n", "\r\n", "\r":
        content = text.replace("\n", end).encode(encoding)
        assert read(save(name, content))[::2] == (rows, codes)
        assert read(save(f"{name}.gz", gzip.compress(content)))[::2] == (rows, codes)


def test_windows_1252_is_found_far_into_a_file(save):
    rows, _, codes = read(save("a.txt", b"plain\n" * 20_000 + "café\ncrème".encode("cp1252")))
    assert (rows[-2:], codes) == ([{"text": "café"}, {"text": "crème"}], ["encoding_guessed"])


@pytest.mark.parametrize(("name", "kind"), [("a.parquet", "parquet"), ("a.arrow", "stream"), ("a.arrow", "file")])
def test_columnar_files_give_their_rows_and_only_the_columns_asked_for(name, kind, save):
    rows = [{"id": n, "Input_ids": [n] * (n % 5), "attention_mask": None} for n in range(40)]
    assert read(save(name, binary(kind, rows)))[:2] == (rows, [f"Row {n} of {name}" for n in range(1, 41)])
    assert read(name, column="input_ids")[0][1] == {"Input_ids": [1], "attention_mask": None}
    assert read(name, column="absent")[0] == rows


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        (table(delimiter=";"), []),
        (table(delimiter="\t"), []),
        (table(quoting=csv.QUOTE_ALL), []),
        (table(lineterminator=",\n"), []),
        ("sep=:\n" + table(delimiter=":"), []),
        ("\n\n" + table(), []),
        ("Cats, by size\n\n" + table(delimiter=";"), ["header_guessed"]),
        ("Cats,\n" + table(), ["header_guessed"]),
        ("Exported by,me\n,\n" + table(), ["header_guessed"]),
    ],
)
def test_tables_as_spreadsheets_save_them_give_the_same_rows(text, codes, save):
    assert read(save("a.csv", text))[::2] == (ROWS, codes)


@pytest.mark.parametrize(
    ("text", "column", "rows", "codes"),
    [
        ("Cats\nid;body\n1;a, b\n2;c\n", None, ["a, b", "c"], ["header_guessed"]),
        ("Cats\nbody\na\n", "Body", ["a"], ["header_guessed"]),
        ("body,kind\na,text\n", "body", ["a"], []),
        (",body\n0,a\n", None, ["a"], []),
        ('id, body \n1, "a, b"\n', None, ["a, b"], []),
        ("body\na, b\nc\n", "body", ["a, b", "c"], ["separator_guessed"]),
    ],
)
def test_a_header_is_found_by_its_shape_or_the_named_column(text, column, rows, codes, save):
    found, _, warned = read(save("a.csv", text), column=column)
    assert ([row["body"] for row in found], warned) == (rows, codes)


def test_any_table_survives_a_round_trip(save):
    cell = st.text(st.sampled_from("a7 ,;|\"'\t\n\\é猫\u2028\x0c["), max_size=8)

    @given(st.lists(st.tuples(cell, cell), max_size=40), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
    def check(pairs, separator, end):
        rows = [{"id": str(n), "text": text, "more": more} for n, (text, more) in enumerate([("a", "b"), *pairs])]
        text = table(rows, delimiter=separator).replace("\n", end)
        assert read(save("a.csv", text))[::2] == ([{k: v or None for k, v in row.items()} for row in rows], [])

    check()


def test_json_lists_in_cells_are_parsed_only_in_list_columns(save):
    row = {"input_ids": [1, 2], "labels": [-100, 2], "messages": [{"role": "user", "content": "a"}]}
    text = table([{key: json.dumps(value) for key, value in row.items()} | {"text": "[1]"}])
    assert read(save("a.csv", text))[0] == [row | {"text": "[1]"}]


@pytest.mark.parametrize(
    ("name", "text", "rows", "lines"),
    [
        ("a", "a\n \n\ufeffb", [{"text": "a"}, {"text": None}, {"text": "b"}], [1, 2, 3]),
        ("a.jsonl", '\nnull\n \n{"text": null}\n"a"', [{}, {}, {}, {"text": None}, {"text": "a"}], [1, 2, 3, 4, 5]),
        ("a.json", '{\n"a": 1\n}\n{"a": 2}', [{"a": 1}, {"a": 2}], [1, 4]),
        ("a.csv", 'text,b\n"a\nb",\n\n,\n', [{"text": "a\nb", "b": None}, {}, {}], [2, 4, 5]),
    ],
)
def test_blank_rows_are_yielded_and_every_row_has_its_line(name, text, rows, lines, save):
    assert read(save(name, text))[:2] == (rows, [f"Line {line} of {name}" for line in lines])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_across_chunks(indent, save):
    rows = [{"text": "é😀\\" * (n % 50), "n": [n, -1.5e-7, None, True]} for n in range(2000)] + [{"text": "a" * MIB}]
    found, places, _ = read(save("a.json", json.dumps(rows, indent=indent)))
    assert found == rows
    assert places[-1] == f"Row 2001 (line {18_002 if indent else 1}) of a.json"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "é\n".encode() + "é".encode("cp1252"), "Line 2 of a.txt mixes UTF-8"),
        ("a.txt", "é\n".encode("cp1252") + "é".encode(), "Line 2 of a.txt mixes UTF-8"),
        ("a.txt", b"a\n" + "кошка".encode("cp1251"), "Line 2 of a.txt is neither UTF-8 nor Windows-1252"),
        ("a.txt", "the cat\nsat\0", "Line 2 of a.txt holds a NUL"),
        ("a.txt", "the cat".encode("utf-16")[:-1], "Cannot read a.txt"),
        ("a.txt.gz", gzip.compress(b"the cat\n" * 9000, mtime=0)[:-9], r"Cannot read past line \d+ of a.txt.gz"),
        ("a.txt", "", "is empty"),
        ("a.xlsx", "PK", "cannot read .xlsx"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "Line 2 of a.jsonl is not valid JSON Lines"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "Line 2 of a.jsonl is not valid JSON Lines"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "same key twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', "Line 1 .* surrogates"),
        ("a.jsonl", '{"a":' * 20_000, "Line 1 of a.jsonl is not valid"),
        ("a.jsonl", "{}\n7", "Line 2 of a.jsonl is 7, not an object"),
        ("a.json", '[{"text": "a"},\n', "Line 2 of a.json lacks .* the closing ]"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "Line 2 of a.json lacks a comma"),
        ("a.json", "[{}]\n[{}]", "Line 2 of a.json goes on after"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", r"Line 3 of a.csv does not fit .*cells: 3, not 2"),
        ("a.csv", "id,text\n1,a\nb\n", r"Line 3 of a.csv does not fit .*cells: 1, not 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "Line 2 of a.csv has a stray or unclosed quote"),
        ("a.csv", "text,text\na,b\n", "Line 1 of a.csv names the column 'text' twice"),
        ("a.csv", "a,b;c\n1,2;3\n", "Line 1 of a.csv splits as well"),
        ("a.csv", "body,kind\na,text\n", "Line 1 of a.csv may be the header, and so may line 2"),
        ("a.csv", "the cat sat\nthe dog sat\n", "Line 1 of a.csv .* may be a header, a title or a row"),
        ("a.csv", "input_ids\n[1 2]\n", "Line 2 of a.csv .* not a JSON list"),
        ("a.csv", "\n,\n", "no header"),
        ("a.parquet", binary("parquet")[:-9], "Cannot read a.parquet"),
        ("a.arrow", binary("stream")[:-30], "Cannot read a.arrow"),
        ("a.arrow", binary("stream", [{"a": "b" * 7}] * 2).replace(b"\7\0\0\0\16", b"\7\0\0\x70\16"), "Cannot read"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_files_are_refused_with_the_cause_and_the_line(name, content, words, save):
    with pytest.raises(BadData, match=words):
        read(save(name, content))


@pytest.mark.parametrize(("name", "start"), [("a.txt", "a\n"), ("a.jsonl", '{}\n{"text": "'), ("a.csv", "text\n")])
def test_a_row_over_the_limit_is_refused_before_its_end(name, start, save):
    cut_off = gzip.compress(start.encode()) + gzip.compress(b"a" * MIB) * 40 + b"not gzip"
    with pytest.raises(BadData, match=r"Line 2 of .* is over 16 MiB"):
        read(save(f"{name}.gz", cut_off))


def test_the_limit_holds_for_columnar_rows_and_for_an_unclosed_quote(save):
    with pytest.raises(BadData, match=r"Row 2 of a\.arrow is over 16 MiB"):
        read(save("a.arrow", binary("stream", [{"text": "a"}, {"text": "a" * 17 * MIB}])))
    with pytest.raises(BadData, match=r"Line 2 of a\.csv is over 16 MiB"):
        read(save("a.csv", 'text\n"' + ("a" * 1023 + "\n") * 17 * 1024))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_the_first_rows_cost_a_fraction_of_the_files_size(name, save):
    rows = [{"text": "a" * 1000}] * 20_000
    content = {
        "a.json": lambda: json.dumps(rows),
        "a.csv": lambda: "text\n" + ("a" * 1000 + "\n") * len(rows),
        "a.parquet": lambda: binary("parquet", rows),
        "a.arrow": lambda: binary("file", rows),
    }.get(name, lambda: json_lines(rows[:1]) * len(rows))
    found = records(save(name, content()), "train", None, print)
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        assert len(list(itertools.islice(found, 50))) == 50
        assert tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes() - before < 6 * MIB
    finally:
        tracemalloc.stop()


def test_abandoned_iterators_let_the_interpreter_exit(save):
    contents = {"a.parquet": binary("parquet", ROWS * 999), "a.arrow": binary("file"), "a.csv": table()}
    code = "from peftbench.addons.data_files import records; import sys\n"
    code += "kept = [records(name, 'train', None, print) for name in sys.argv[1:]]; list(map(next, kept))"
    files = [Path(save(name, content)).absolute() for name, content in contents.items()]
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code, *files], cwd=root, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


# ---- Globs and folders -----------------------------------------------------------------------------------------------


def test_a_glob_gives_its_files_in_order_and_one_format(save):
    save("d/x/b.jsonl.gz", gzip.compress(json_lines(ROWS[2:]).encode()))
    save("d/a.jsonl", json_lines(ROWS[:2]))
    save("d/empty.jsonl", "")
    save("d/README.md", "Cats")
    assert read("d/**/*.jsonl*")[::2] == (ROWS, [])
    assert read("d/a.jsonl", split="test")[::2] == (ROWS[:2], ["split_ignored"])
    with pytest.raises(BadData, match="two formats"):
        read("d/*")
    with pytest.raises(BadData, match="does not exist"):
        read("d/*.csv")


def test_a_folder_gives_its_split_through_the_same_readers_and_leaves_no_cache(save, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    save("csv/train.csv", table(ROWS[:1]))
    save("csv/test.csv", table(delimiter=";").encode("utf-16"))
    assert read("csv", "test")[0] == ROWS
    with pytest.raises(BadData, match="one of: train, test"):
        read("csv", "dev")
    assert not (tmp_path / "cache").exists()


def test_a_folders_card_chooses_its_files_and_field(save):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: dev\n    path: b.json\n{}---\n"
    save("d/a.json", json_lines())
    save("d/b.json", json.dumps({"data": ROWS[:1]}))
    save("d/README.md", card.format(""))
    assert read("d", "dev")[0] == [{"data": ROWS[:1]}]
    save("d/README.md", card.format("  field: data\n"))
    assert [row["text"] for row in read("d", "dev")[0]] == TEXTS[:1]


def test_folders_without_data_are_refused(save):
    save("d/README.md", "Cats")
    save("e/state.json", "{")
    for folder in "de":
        with pytest.raises(BadData, match=f"Cannot read {folder}"):
            read(folder)


def test_a_folder_named_like_a_pattern_never_gives_another_folders_rows(save):
    save("a1/train.jsonl", json_lines())
    save("a[1]/train.jsonl", json_lines(ROWS[:1]))
    assert read("a[1]/train.jsonl")[0] == ROWS[:1]
    with pytest.raises(BadData, match="Rename it"):
        read("a[1]")


def test_values_that_datasets_stores_as_json_are_parsed():
    rows = [{"messages": [{"role": "user", "content": "7"}, {"role": "tool", "name": "f"}], "more": {"a": "7"}}]
    features = datasets.Features(messages=datasets.List(datasets.Json()), more={"a": datasets.Value("string")})
    datasets.Dataset.from_list(rows, features).to_parquet("a.parquet")
    assert read("a.parquet")[0] == rows


def test_save_to_disk_folders_give_their_rows():
    data = datasets.Dataset.from_list(ROWS)
    data.select([3, 1, 2]).save_to_disk("one", num_shards=2)
    datasets.DatasetDict(train=data.select([0]), test=data).save_to_disk("two")
    assert read("one")[0] == [ROWS[3], ROWS[1], ROWS[2]]
    assert read("two", "test")[::2] == (ROWS, [])
    with pytest.raises(BadData, match="one of: train, test"):
        read("two", "dev")
