"""Every command's tables, as aligned text or as Markdown. The first row holds the headings."""

from collections.abc import Collection, Sequence

from tabulate import tabulate

Table = Sequence[Sequence[str]]


def alignments(table: Table, left: Collection[int]) -> list[str]:
    return ["left" if column in left else "right" for column in range(len(table[0]))]


def text_lines(table: Table, left: Collection[int] = ()) -> list[str]:
    """A line for each row. The columns in `left` go to the left, and the others to the right."""
    text = tabulate(table, tablefmt="plain", colalign=alignments(table, left), disable_numparse=True)
    return [line.rstrip() for line in text.split("\n")]


def markdown_lines(table: Table, left: Collection[int] = ()) -> list[str]:
    """The cells must already be escaped."""
    headings, *rows = table
    return tabulate(rows, headings, "pipe", colalign=alignments(table, left), disable_numparse=True).split("\n")
