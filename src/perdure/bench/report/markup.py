"""Tables of plain text as Markdown, LaTeX or HTML, and the page that holds them."""

import base64
import html
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

LATEX_SPELLINGS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "°": r"$^\circ$",
    "−": "$-$",
    "\n": " ",
} | {character: f"\\{character}" for character in "&%$#_{}"}
ROWS_PER_PAGE = 36
_LATEX_MARKS = re.compile(r"(?:\$\^\\\w+\$)+")
# How many characters of each size fit across the article class's text.
_LATEX_SIZES = {r"\small": 64, r"\footnotesize": 70, r"\scriptsize": 76}
_HEADER_CHARACTERS = 12
# What fits across one column of a two-column page, and across both, in footnotesize.
_ACROSS_ONE, _ACROSS_BOTH = 50, 102


@dataclass(frozen=True)
class PrintedTable:
    """Cells of plain text. The first `names` columns are words, and the others are figures.

    `best` holds the row and the column of each cell to set in bold. `above` has a
    title over each column, which neighbours share. `label` makes it a paper's table in LaTeX.
    """

    header: list[str]
    rows: list[list[str]]
    names: int
    caption: str = ""
    best: frozenset[tuple[int, int]] = frozenset()
    above: Sequence[str] = ()
    label: str | None = None

    @property
    def titles(self) -> list[str]:
        """Each column's title on one line."""
        return [", ".join(filter(None, both)) for both in zip_longest(self.above, self.header)]

    def markdown(self) -> str:
        rule = ["---" if n < self.names else "---:" for n in range(len(self.header))]
        rows = [[*map(markdown_text, self.titles)], rule, *self._cells(markdown_text, "**{}**")]
        lines = [f"| {' | '.join(cells)} |" for cells in rows]
        return "\n".join([markdown_text(self.caption), ""] * bool(self.caption) + lines) + "\n"

    def latex(self, title: str = "") -> str:
        """It needs the package booktabs. A long or wide table continues in further ones."""
        titles = [_header_lines(one) for one in self.header]
        by_column = zip(titles, *self.rows, strict=True)
        widths = [1 + max(map(len, [*lines, *cells])) for lines, *cells in by_column]
        header = [_stacked(lines, "lr"[n >= self.names]) for n, lines in enumerate(titles)]
        cells = self._cells(_latex_text, r"\textbf{{{}}}")
        if self.label:  # Marks hang to the right, so that the digits stay in line.
            cells = [[_LATEX_MARKS.sub(r"\\rlap{\g<0>}", cell) for cell in row] for row in cells]
        sizes = {r"\footnotesize": _ACROSS_BOTH} if self.label else _LATEX_SIZES
        lines: list[str] = []
        for part in self._columns_that_fit(widths, max(sizes.values())):
            across = sum(widths[n] for n in part)
            size = next((size for size, room in sizes.items() if across <= room), r"\tiny")
            kind = "table" if self.label and across <= _ACROSS_ONE else "table*"
            sides = "".join("lr"[n >= self.names] for n in part)
            top, *rows = (" & ".join(row[n] for n in part) + r" \\" for row in (header, *cells))
            gap = 6 if self.label and _ACROSS_ONE < across < 0.85 * _ACROSS_BOTH else 3
            spans = self._spans(part, widths)
            for start in range(0, len(rows), ROWS_PER_PAGE):
                said = "Continued." if lines else self.caption
                caption = _latex_text(". ".join(filter(None, [title, said])))
                label = rf"\label{{{self.label}}}" if self.label and not lines else ""
                lines += [rf"\begin{{{kind}}}[tbp]", rf"\caption{{{caption}}}{label}"]
                lines += [rf"\smallskip\centering{size}\setlength{{\tabcolsep}}{{{gap}pt}}"]
                lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", *spans, top, r"\midrule"]
                lines += [*rows[start : start + ROWS_PER_PAGE], r"\bottomrule", r"\end{tabular}"]
                lines += [rf"\end{{{kind}}}", ""]
        return "\n".join(lines)

    def _spans(self, part: Sequence[int], widths: Sequence[int]) -> list[str]:
        """The line of the titles `above`, and the rules under them."""
        if not any(self.above):
            return []
        cells, rules, start = [], "", 1
        for title, run in groupby(part, self.above.__getitem__):
            own = [widths[n] for n in run]
            text = _stacked(textwrap.wrap(title, sum(own)), "c")
            cells.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{text}}}")
            rules += rf"\cmidrule(lr){{{start}-{start + len(own) - 1}}}" * bool(title)
            start += len(own)
        return [" & ".join(cells) + r" \\", rules]

    def _columns_that_fit(self, widths: Sequence[int], room: int) -> list[list[int]]:
        """Runs of the figures' columns, each after the words' columns, that a page can hold."""
        parts = [list(range(self.names))]
        for column in range(self.names, len(widths)):
            if sum(widths[n] for n in [*parts[-1], column]) > room and len(parts[-1]) > self.names:
                parts.append(list(range(self.names)))
            parts[-1].append(column)
        return parts

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            kinds = ["word" if n < self.names else "figure" for n in range(len(cells))]
            pairs = zip(kinds, cells, strict=True)
            return "<tr>" + "".join(f'<{tag} class="{k}">{c}</{tag}>' for k, c in pairs) + "</tr>"

        header = line([*map(html.escape, self.titles)], "th")
        body = "\n".join(line(row, "td") for row in self._cells(html.escape, "<strong>{}</strong>"))
        return (
            f'<div class="table"><table><thead>{header}</thead>\n<tbody>{body}</tbody></table>'
            f'</div><p class="caption">{html.escape(self.caption)}</p>'
        )

    def _cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [
            [(bold if (n, m) in self.best else "{}").format(escape(c)) for m, c in enumerate(row)]
            for n, row in enumerate(self.rows)
        ]


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|<>&$])", r"\\\1", text).replace("\n", " ")


def _latex_text(text: str) -> str:
    spelled = "".join(LATEX_SPELLINGS.get(character, character) for character in text)
    return re.sub(r"^-(?=\d)", "$-$", spelled)


def _header_lines(title: str) -> list[str]:
    return textwrap.wrap(title, _HEADER_CHARACTERS, break_long_words=False)


def _stacked(lines: Sequence[str], side: str) -> str:
    text = r"\\".join(map(_latex_text, lines))
    return rf"\shortstack[{side}]{{{text}}}" if len(lines) > 1 else text


STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1100px; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 3rem; padding-bottom: .3rem; border-bottom: 2px solid #1c2430; }
h3 { margin: 2rem 0 .3rem; }
nav { columns: 26rem; }
nav a { display: block; color: #175a9c; text-decoration: none; }
.notes { background: #fff7e0; border-left: 4px solid #e0a800; padding: .5rem 2rem; }
.table { overflow-x: auto; margin-bottom: .5rem; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
.caption { color: #566070; font-size: 13px; margin: 0 0 1.5rem; }
th, td { padding: .25rem .6rem; text-align: left; vertical-align: top; }
th { border-bottom: 1px solid #1c2430; vertical-align: bottom; }
tbody tr:nth-child(even) { background: #f3f5f8; }
.figure { text-align: right; }
td.figure { white-space: nowrap; }
img { display: block; max-width: 100%; margin: 1rem 0; }
"""
TITLE = "Perdure report"
LEGEND = (
    "ACC is the mean final accuracy over all tasks, and pooled ACC that over all test rows. Their "
    "averages are the means, over the tasks, of the accuracy on all that had been seen, and "
    "anytime ACC is the same over points of the stream. FA1 is the final accuracy on task 1. BWT "
    "is the mean change since each task was learnt, forgetting the mean fall from its best, and "
    "FWT the mean lead over no training just before it. All are in percent. Kept counts the "
    "examples held at the end. A paired lead compares two settings seed by seed."
)


class Page:
    """Everything given to it is shown as text, whatever it spells."""

    def __init__(self) -> None:
        self._links: list[str] = []
        self._parts: list[str] = []

    def section(self, name: str, title: str, notes: Iterable[str]) -> None:
        self._links.append(f'<a href="#{html.escape(name)}">{html.escape(title)}</a>')
        self._parts.append(f'<h2 id="{html.escape(name)}">{html.escape(title)}</h2>')
        if items := "".join(f"<li>{html.escape(note)}</li>" for note in dict.fromkeys(notes)):
            self._parts.append(f'<ul class="notes">{items}</ul>')

    def heading(self, title: str) -> None:
        self._parts.append(f"<h3>{html.escape(title)}</h3>")

    def table(self, table: PrintedTable) -> None:
        self._parts.append(table.html())

    def picture(self, png: bytes, description: str) -> None:
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        self._parts.append(f'<img alt="{html.escape(description)}" src="{source}">')

    def html(self) -> str:
        contents = f"<nav>{''.join(self._links)}</nav>" if len(self._links) > 1 else ""
        body = "\n".join(self._parts)
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{TITLE}</title><style>{STYLE}</style></head>\n"
            f"<body><h1>{TITLE}</h1><p>{LEGEND}</p>{contents}\n{body}\n</body></html>\n"
        )
