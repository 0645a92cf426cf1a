"""The manual: its generated table is current, and its links lead somewhere."""

import json
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

import peftbench
from benchmarks import reference_table

ROOT = reference_table.ROOT
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings. It numbers those that repeat."""
    anchors = set()
    seen = Counter()
    for heading in re.findall(r"^#+ (.+)$", prose_of(page), flags=re.MULTILINE):
        text = re.sub(r"\]\([^)]*\)", "", heading)
        anchor = re.sub(r"[^\w\- ]", "", text.strip().lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def relative_links(page):
    """Each link as it is written, with the path and the anchor that it names."""
    text = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for link in re.findall(r"\]\(([^)\s]+)", text):
        parts = urlsplit(link)
        if not parts.scheme and not parts.netloc:
            path = page.parent / unquote(parts.path) if parts.path else page
            yield link, path.resolve(), parts.fragment


def broken_links(page):
    broken = []
    for link, path, anchor in relative_links(page):
        if not path.exists() or (anchor and path.suffix == ".md" and anchor not in anchors_of(path)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_page_image_or_anchor_is_found(tmp_path):
    (tmp_path / "other.md").write_text("## What `--fast` does\n```sh\n# A comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[good](#top) [`good`](other.md#what---fast-does) [remote](https://example.org/gone) `code[0](x)`\n"
        "[bad](gone.md) [![bad](gone.svg)](other.md) [bad](#gone) [bad](other.md#a-comment)\n"
    )
    assert broken_links(page) == ["gone.md", "gone.svg", "#gone", "other.md#a-comment"]


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert set(pages) - {path for _, path, _ in relative_links(readme)} == set()


def test_the_reference_table_is_current():
    assert reference_table.main(["--check"]) == 0


def test_a_stale_table_fails_the_check_until_it_is_rewritten(tmp_path, monkeypatch):
    current = reference_table.PAGE.read_text(encoding="utf-8")
    stale = current.replace(reference_table.END, f"| an old row |\n{reference_table.END}")
    page = tmp_path / "benchmarks.md"
    page.write_text(stale, encoding="utf-8")
    monkeypatch.setattr(reference_table, "PAGE", page)

    assert reference_table.main(["--check"]) == 1
    assert page.read_text(encoding="utf-8") == stale
    assert reference_table.main([]) == 0
    assert page.read_text(encoding="utf-8") == current


def test_the_readmes_headline_is_the_kept_result():
    turns = json.loads((ROOT / "benchmarks/reference/peer-turns.json").read_text())["Qwen 7B"]
    speeds = {name: turn["timed_tokens"] / turn["seconds"] for name, turn in turns.items()}
    gib = turns["fast"]["peak_allocated_bytes"] / 2**30
    readme = prose_of(ROOT / "README.md")
    assert f"{speeds['fast']:,.0f} tokens/s in {gib:.2f} GiB" in readme
    assert f"{speeds['fast'] / speeds['unsloth']:.2f} times Unsloth's speed" in readme


def test_every_kept_turn_has_its_speed_in_the_benchmarks():
    jobs = json.loads((ROOT / "benchmarks/reference/peer-turns.json").read_text())
    speeds = [f" {turn['timed_tokens'] / turn['seconds']:,.0f} " for turns in jobs.values() for turn in turns.values()]
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert len(speeds) > 30
    assert [speed for speed in speeds if speed not in page] == []


def test_the_example_of_the_python_interface_runs_and_every_public_name_is_listed(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/reference/python.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("True python benchmark_peft.py")
    assert [name for name in peftbench.__all__ if f"| `peftbench.{name}" not in page] == []
