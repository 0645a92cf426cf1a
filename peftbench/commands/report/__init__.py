"""Draw results as one HTML page that works offline, or one chart as SVG or PNG.

  peftbench report sweep-folder --output report.html
  peftbench report before after --chart throughput --output speed.svg

Runs are grouped and compared as by `peftbench compare`. Exit status: 0 done; 2 bad options or input; 1 not written.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from peftbench.core.errors import InputError
from peftbench.core.output import set_up_logs, write_text

from .. import stored
from ..compare import findings, new_parser, tables
from ..compare.rows import gather

CHARTS = ("throughput", "memory", "components", "steps", "scaling", "profile")
KINDS = (".html", ".htm", ".svg", ".png")


def main(argv: Sequence[str]) -> int:
    parser = new_parser("peftbench report", __doc__)
    add = parser.add_argument
    add("--output", default="report.html", metavar="FILE", help=".html, .svg or .png (default: report.html)")
    add("--chart", type=str.lower, choices=CHARTS, help="the one for an SVG or PNG (default: throughput)")
    own = parser.parse_intermixed_args(argv)
    kind = ".html" if own.output == "-" else Path(own.output).suffix.lower()
    if kind not in KINDS:
        parser.error(f"--output {own.output!r} must end in .html, .svg or .png. For a table, use peftbench compare.")
    if own.chart and kind.startswith(".htm"):
        parser.error("the page has every chart. Drop --chart, or give an --output that ends in .svg or .png.")
    set_up_logs(verbose=False)
    try:
        if not importlib.util.find_spec("matplotlib"):
            raise InputError("A report needs matplotlib. In peftbench's folder, run: pip install '.[report]'")
        from . import charts, page

        stored.require_output(own.output)
        rows, skipped = gather(own.paths, gating=False)
        comparison = findings.compare(rows, skipped, findings.Settings(own.baseline, own.price, own.run_noise))
        items = charts.items_of(rows, comparison)
        if kind.startswith(".htm"):
            written = write_text(page.render(items, comparison), own.output)
        else:
            written = save(
                charts.image(own.chart or CHARTS[0], items, kind[1:], tables.heading(comparison)), own.output
            )
            for note in tables.notes(comparison):  # An image has no place for them.
                logger.warning(note)
    except InputError as error:
        logger.error(tables.printable(str(error)))
        return 2
    except KeyboardInterrupt:
        return 130
    if written and own.output != "-":
        logger.info(f"Wrote {own.output}")
    return int(not written)


def save(image: bytes, output: str) -> bool:
    try:
        Path(output).write_bytes(image)
    except OSError as error:
        logger.error(f"Cannot write {output}: {error.strerror}. Choose another file.")
        return False
    return True
