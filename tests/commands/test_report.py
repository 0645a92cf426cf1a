"""`peftbench report`. The page is also opened in headless Chromium, where there is one."""

import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from made_up import result, write
from matplotlib.figure import Figure

from peftbench.commands import report
from peftbench.commands.compare import findings, rows
from peftbench.commands.report import charts
from peftbench.commands.report.items import items_of

HOSTILE = "</svg><script>alert(1)</script><img src=x> $\\bad{$"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    profile = {"phases": {"forward_seconds": 1, "backward_seconds": 3}, "device": {"matmul_seconds": 4}}
    warned = {"warnings": [{"code": "mostly_padding", "message": f"Padding. {HOSTILE}"}], "command": f"run {HOSTILE}"}
    return write(
        tmp_path_factory.mktemp("results"),
        result(1000, 0.1, {"profile": profile}),
        result(1500, changes=warned, kernels=HOSTILE),
        result(600, devices=2, strategy="ddp"),
        result(changes={"status": "oom", "error": f"No room. {HOSTILE}"}, mbs=64),
    )


@pytest.fixture(scope="module")
def page(results, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    assert report.main([results, "--output", str(path)]) == 0
    return path


def drawn(name, results):
    table, _ = rows.gather([results], gating=False)
    items = items_of(table, findings.compare(table, [], findings.Settings()))
    chart = charts.CHARTS[name]
    figure = Figure()
    chart.draw(figure, [item for item in items if chart.takes(item)])
    return figure.axes[0]


def test_the_marks_are_where_the_figures_say(results):
    speed = drawn("throughput", results)
    assert [bar.get_width() for bar in speed.patches] == [1000, 1500, 600]
    assert speed.collections[0].get_segments()[0][:, 0].tolist() == pytest.approx([900, 1100])
    assert speed.texts[-1].get_text() == "out of memory"
    assert drawn("memory", results).lines[0].get_xydata().tolist() == [[393814016 / 2**30, 1000]]
    assert [bar.get_width() * 2**20 for bar in drawn("components", results).patches[::3]] == [558400, 131072, 262256]
    timed, warm_up = drawn("steps", results).lines
    assert (list(warm_up.get_xdata()), list(timed.get_xdata())) == ([1, 2], list(range(3, 11)))
    assert drawn("scaling", results).lines[0].get_xydata().tolist() == [[1, 1], [2, 0.6]]
    assert [(bar.get_x(), bar.get_width()) for bar in drawn("profile", results).patches] == [(0, 0.25), (0.25, 0.75)]


def test_the_page_has_every_chart_failure_warning_and_command_as_text(page):
    text = page.read_text()
    assert (text.count("<svg"), text.count("</svg>"), "<script" in text, "<img" in text) == (6, 6, False, False)
    assert all(f"{start} {HOSTILE}" in html.unescape(text) for start in ("<pre>run", "Padding.", "No room."))
    assert re.findall(r'(?:href="|url\()[^#]', text) == []


PROBE = """<script>
const box = element => element.getBoundingClientRect();
document.title = JSON.stringify({
  loaded: performance.getEntriesByType("resource").length,
  foreign: document.querySelectorAll("script, img").length - 1,
  charts: [...document.querySelectorAll("svg")].filter(svg => box(svg).height > 50 && box(svg).width > 500).length,
  overflow: document.documentElement.scrollWidth > innerWidth,
  failed: document.querySelector("tr.failed").innerText.includes("out of memory"),
  command: document.querySelectorAll("pre")[1].innerText,
});
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_chromium_draws_the_page_and_loads_nothing(page, tmp_path):
    """The probe needs the page's ban on scripts lifted, so escaping alone must hold."""
    (tmp_path / "page.html").write_text(re.sub("<meta http-equiv.*", "", page.read_text()) + PROBE)
    quiet = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
    flags = [*quiet.split(), f"--user-data-dir={tmp_path}/data"]
    if os.geteuid() == 0:  # Chromium does not start as root otherwise.
        flags.append("--no-sandbox")
    command = [CHROMIUM, "--headless", "--disable-gpu", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    wanted = {"loaded": 0, "foreign": 0, "charts": 6, "overflow": False, "failed": True, "command": f"run {HOSTILE}"}
    assert found == wanted


def test_one_chart_is_an_image(results, tmp_path):
    assert report.main([results, "--output", f"{tmp_path}/a.svg"]) == 0
    assert "1,500" in [one.text for one in ElementTree.parse(tmp_path / "a.svg").iter()]
    assert report.main([results, "--chart", "scaling", "--output", f"{tmp_path}/a.PNG"]) == 0
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_chart_with_no_data_is_refused_and_failures_alone_make_a_page(tmp_path, capfd):
    folder = write(tmp_path / "results", result(changes={"status": "oom"}))
    assert report.main([folder, "--chart", "profile", "--output", f"{tmp_path}/a.svg"]) == 2
    assert "needs a run with --profile" in capfd.readouterr().err
    assert report.main([folder, "--output", "-"]) == 0
    assert capfd.readouterr().out.count("<svg") == 1
