"""`peftbench compare`, on made-up results."""

import csv
import io
import json
import math
import os
import re

import pytest
from harness import ROOT, missing_keys
from made_up import SAMPLE, result, write

from peftbench.commands import compare

FORMATS = ROOT / "tests/formats"
OOM = {"status": "oom", "error": "Out of memory."}


@pytest.fixture
def run(capfd):
    def run(*arguments):
        capfd.readouterr()
        return compare.main(list(map(str, arguments))), *capfd.readouterr()

    return run


@pytest.fixture
def compared(run, tmp_path):
    return lambda *results, flags=(): json.loads(run(write(tmp_path / "all", *results), "--format=json", *flags)[1])


def test_repeats_are_one_row_and_their_spread_makes_the_intervals(compared):
    eager = [result(1000 * math.exp(x), output=f"{x}.json") for x in (-0.01, 0, 0.01)]
    inductor = [result(1500 * math.exp(x), jit_backend="inductor") for x in (-0.01, 0, 0.01)]
    first, second = compared(*eager, *inductor)["rows"]
    assert (first["runs"], second["options"], second["verdict"]) == (3, {"jit_backend": "inductor"}, "faster")
    assert first["ci95_high"] == pytest.approx(1000 * math.exp(4.303 * 0.01 / 3**0.5), 1e-5)
    assert second["ratio"] == pytest.approx(1.5)
    assert second["ratio_ci95_low"] == pytest.approx(1.5 / math.exp(2.776 * 0.01 * (2 / 3) ** 0.5), 1e-5)


@pytest.mark.parametrize(
    ("rate", "margin", "flags", "verdict"),
    [
        (1020, 0.001, [], "no clear difference"),
        (1020, 0.001, ["--run-noise=0"], "faster"),
        (900, 0.005, [], "slower"),
        (900, 0.3, [], "no clear difference"),
        (900, None, [], "too few steps to tell"),
    ],
)
def test_single_runs_allow_for_noise_that_they_cannot_show(rate, margin, flags, verdict, compared):
    assert compared(result(), result(rate, margin, mbs=2), flags=flags)["rows"][1]["verdict"] == verdict


def test_cost_payback_and_scaling(compared):
    compiled = result(1600, changes={"compile.seconds": 30}, jit_backend="inductor")
    four = result(750, devices=4, strategy="fsdp2")
    rows = compared(result(1000), compiled, four, flags=["--price=3.6"])["rows"]
    assert rows[0]["cost_per_million_tokens"] == pytest.approx(1)  # A million tokens take 1,000 s.
    assert rows[1]["payback_steps"] == pytest.approx(2500, abs=1)  # A step of 32 tokens takes 20 ms, not 32.
    assert [row["scaling_efficiency"] for row in rows] == [1, None, 0.75]


def test_attention_that_fast_keeps_only_on_more_ranks_is_not_credited_to_scaling(compared):
    job = {"fast": True, "gradient_checkpointing": True}
    kept = {"changes": {"fast_extras": ["keep_attention"]}, "keep_attention": True}
    rows = compared(result(1000, **job), result(1100, devices=8, strategy="fsdp2", **job, **kept))["rows"]
    assert [row["scaling_efficiency"] for row in rows] == [None, None]


@pytest.mark.parametrize(
    ("changes", "options", "code"),
    [
        ({"environment.device_name": "Other"}, {}, "unlike_hardware"),
        ({"environment.versions.torch": "2.10.0"}, {}, "unlike_versions"),
        ({}, {"seq_length": 64}, "unlike_work"),
        ({}, {"packing": True}, "unlike_work"),
        ({"model.parameters_base": 5}, {}, "unlike_work"),
        ({}, {"simulate_world_size": 8}, "simulated"),
    ],
)
def test_unlike_runs_are_no_repeats_and_get_a_warning(changes, options, code, compared):
    found = compared(result(), result(changes=changes, **options))
    assert len({row["label"] for row in found["rows"]}) == 2
    assert [one["code"] for one in found["warnings"] if one["rows"] == [2]] == [code, "assumed_noise"]


def test_each_model_is_held_to_its_own_baseline(compared):
    results = [result(model=model, jit_backend=backend) for model in "ab" for backend in ("eager", "inductor")]
    assert [row["baseline_row"] for row in compared(*results)["rows"]] == [None, 1, None, 3]
    assert [row["baseline_row"] for row in compared(flags=["--baseline=2"])["rows"]] == [2, None, 2, 2]


def test_a_copy_is_not_a_repeat_and_a_failure_is_not_a_speed(compared):
    one = result()
    found = compared(one, one, result(5, changes=OOM), result(changes=OOM, mbs=8))
    rows = [
        (row["status"], row["runs"], row["runs_planned"], row["tokens_per_second_per_gpu"]) for row in found["rows"]
    ]
    assert rows == [("ok", 1, 2, 1000), ("oom", 0, 1, None)]
    assert "is a copy" in found["warnings"][-1]["message"]


@pytest.mark.parametrize(
    ("after", "status", "words"),
    [
        ([result(rate) for rate in (999, 1000, 1002)], 0, "passed"),
        ([result(rate) for rate in (979, 980, 982)], 0, "passed"),
        ([result(rate) for rate in (899, 900, 902)], 4, "10.0% slower"),
        ([result(rate) for rate in (700, 900, 1200)], 0, "noise could do that"),
        ([result(rate) for rate in (800, 801, 300)], 4, "even the fastest is slower"),
        ([result(rate) for rate in (990, 991, 300)], 0, "noise could do that"),
        ([result(4000, changes={"model.parameters_base": 7})], 2, "another model"),
        ([result(changes=OOM)], 4, "fails, where row 1 runs"),
        ([result(changes={"status": "interrupted"})], 2, "has not run"),
    ],
)
def test_the_gate(after, status, words, run, tmp_path):
    before = write(tmp_path / "before", *(result(rate) for rate in (998, 1000, 1002)))
    found, out, _ = run(before, write(tmp_path / "after", *after), "--fail-if-slower", "3%")
    assert (found, words in out) == (status, True)


def test_the_gate_pairs_the_rows_of_two_sweeps_and_takes_loose_files(run, tmp_path):
    before = write(tmp_path / "before", result(1000), result(2000, mbs=2))
    after = write(tmp_path / "after", result(1700, mbs=2), result(1000))
    status, out, _ = run(before, after, "--fail-if-slower=3%")
    assert (status, "Row 3 is 15.0% slower than row 2." in out) == (4, True)
    assert run(f"{before}/0001.json", f"{before}/0000.json", "--fail-if-slower=3%")[0] == 4
    changed = write(tmp_path / "changed", result(1000), result(500, mbs=2, max_steps=50))
    assert run(before, changed, "--fail-if-slower=3%")[0] == 2


def test_the_gate_does_not_take_the_baselines_repeats_for_runs_to_judge(run, tmp_path):
    write(tmp_path, *(result(rate) for rate in (1000, 1001, 1002, 900, 901, 902)))
    status, _, said = run(*sorted(tmp_path.glob("*.json")), "--fail-if-slower=3%")
    assert (status, "Put each side in a folder" in said) == (2, True)


def test_pooled_folders_and_an_unknown_ending_are_named(run, tmp_path):
    folders = [write(tmp_path / name, result()) for name in ("before", "after")]
    assert ["several folders" in run(*given)[1] for given in ([tmp_path], folders)] == [True, False]
    said = [run(*folders, "--output", tmp_path / name)[2] for name in ("table.html", "table.txt")]
    assert ["gets plain text" in one for one in said] == [True, False]


def test_fast_is_one_name_and_a_note_says_what_it_chose(compared):
    fused = {"fast": True, "kernels": "fused"}
    found = compared(result(), result(**fused, cuda_graphs=True), result(**fused, model="other"))
    assert [row["label"].split()[2:] for row in found["rows"][1:]] == [["--fast"]] * 2
    notes = [one["message"] for one in found["warnings"] if one["code"] == "fast_recipe"]
    assert [("--kernels fused" in note, "--cuda-graphs" in note) for note in notes] == [(True, True), (True, False)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (SAMPLE.read_text()[:500], "damaged or not JSON"),
        ("", "damaged or not JSON"),
        ("[1]", "from another program"),
        ((FORMATS / "plan-1.json").read_text(), "from peftbench plan"),
        (json.dumps(result(changes={"schema_version": 2})), "Upgrade"),
        (json.dumps(result(changes={"throughput": {}})), "it lacks"),
        (json.dumps(result(math.nan)), "is nan"),
        (json.dumps(result(mbs="2")), "its mbs"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(content, words, run, tmp_path):
    folder = write(tmp_path / "all", result())
    bad = tmp_path / "all/bad.json"
    bad.write_text(content)
    for argument, status in ((bad, 2), (folder, 0)):
        found, *said = run(argument)
        assert (found, str(bad) in "".join(said), words in " ".join("".join(said).split())) == (status, True, True)
    assert run(SAMPLE, folder, "--fail-if-slower=50%")[0] == (4 if "from" in words else 2)


def test_the_table_does_not_replace_a_result(run, tmp_path):
    folder = write(tmp_path / "all", result())
    assert run(folder, "--output", f"{folder}/0000.json")[0] == 2
    assert json.loads((tmp_path / "all/0000.json").read_text())["schema_version"] == 1


def test_text_from_results_stays_text_in_every_format(run, tmp_path):
    names = ["=1+1", "@x", "-2", "a|b\n<i>\x1b[2J"]
    folder = write(tmp_path / "all", *(result(model=name) for name in names))
    table = list(csv.DictReader(io.StringIO(run(folder, "--format=csv")[1])))
    assert [row["model"] for row in table] == ["'=1+1", "'@x", "'-2", "a|b <i>\\x1b[2J"]
    assert float(table[0]["tokens_per_second_per_gpu"]) == 1000
    status, out, _ = run(folder, "--output", tmp_path / "table.md")
    assert (status, "\x1b" in out) == (0, False)
    assert r"a\|b \<i\>" in (tmp_path / "table.md").read_text()


def text_cells(line):
    return re.split(r" {2,}", line.strip())


def markdown_cells(line):
    return [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


@pytest.mark.parametrize(("style", "cells_of"), [("text", text_cells), ("markdown", markdown_cells)])
@pytest.mark.parametrize("texts", [("007", "1e3", "1.50"), ("  padded  ", "漢字", "a|b|")])
def test_a_cell_is_neither_read_as_a_number_nor_split(style, cells_of, texts, run, tmp_path):
    """A trial's status has a cell to itself, so a whole column can look like numbers."""
    results = [result(changes={"trial": {"status": text}}, model=text) for text in texts]
    _, out, _ = run(write(tmp_path / "all", *results), "--format", style)
    table = out.split("\n\n")[1].splitlines()
    assert [cells_of(line) for line in table[-3:]] == [
        [str(number), f"{text.strip()}: eager", "0 of 1", text.strip()] for number, text in enumerate(texts, 1)
    ]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_table_that_cannot_be_written_has_the_status_that_help_gives(run, capfd):
    assert run(SAMPLE, "--output", "/dev/full")[0] == 1
    with pytest.raises(SystemExit):
        run("--help")
    assert "1 the output could not be written" in " ".join(capfd.readouterr().out.split())


def test_a_thousand_results_are_grouped(compared):
    found = compared(*(result(1000 + n, mbs=1 + n % 250) for n in range(1000)))
    assert [row["runs"] for row in found["rows"]] == [4] * 250


def test_a_sweep_of_format_1_opens_whole(run):
    found = json.loads(run(FORMATS / "sweep-1", "--format=json")[1])
    old = FORMATS / "compare-1.json"
    assert [(row["status"], row["runs"]) for row in found["rows"]] == [("ok", 1), ("not_run", 0)]
    assert missing_keys(json.loads(old.read_text()), found) == []


@pytest.mark.parametrize("cold", [False, True])
def test_a_hit_in_a_cache_that_started_empty_is_not_called_cached(cold, compared):
    found = result(1000, jit_backend="thunder") | {"trial": {"name": "a", "status": "ok", "cold_caches": cold}}
    found["compile"] = found["compile"] | {"seconds": 9.0, "cache_hits": 1}
    assert compared(found)["rows"][0]["compile_cached"] is not cold


def on_data(fingerprint, **options):
    return result(changes={"data": {"rows": 4, "fingerprint": fingerprint}}, dataset="train.jsonl", **options)


def test_runs_on_other_rows_under_one_file_name_are_not_repeats(compared):
    found = compared(on_data("aaaaaaaa11"), on_data("bbbbbbbb22"), on_data("aaaaaaaa11"))
    assert [(row["label"], row["runs"]) for row in found["rows"]] == [("[data aaaaaaaa]", 2), ("[data bbbbbbbb]", 1)]
    (warning,) = [warning for warning in found["warnings"] if warning["code"] == "unlike_work"]
    assert (warning["rows"], "the data differs" in warning["message"]) == ([2], True)


@pytest.mark.parametrize(
    ("other", "is_unlike"),
    [
        (on_data("bb", jit_backend="inductor"), True),
        (on_data("aa", jit_backend="inductor"), False),
        (on_data("bb", mbs=64), False),  # It read more of the file.
        (result(dataset="train.jsonl", jit_backend="inductor"), False),  # Release 1 has no fingerprint.
    ],
)
def test_data_is_called_unlike_only_where_the_fingerprints_can_tell(other, is_unlike, compared):
    found = compared(on_data("aa"), other)
    assert ("unlike_work" in [warning["code"] for warning in found["warnings"]]) == is_unlike
