"""A table of plain text, as Markdown, LaTeX or HTML."""

import html
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
    "\n": " ",
} | {character: f"\\{character}" for character in "&%$#_{}"}
ROWS_PER_PAGE = 36
# How many characters of each size fit across the article class's text.
_LATEX_SIZES = {r"\small": 64, r"\footnotesize": 70, r"\scriptsize": 76}
_HEADER_CHARACTERS = 12


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `names` columns are words, and the others are figures.

    `best` holds the row and the column of each cell to set in bold.
    """

    header: list[str]
    rows: list[list[str]]
    names: int
    caption: str = ""
    best: frozenset[tuple[int, int]] = frozenset()

    def markdown(self) -> str:
        rule = ["---" if n < self.names else "---:" for n in range(len(self.header))]
        rows = [[*map(markdown_text, self.header)], rule, *self._cells(markdown_text, "**{}**")]
        lines = [f"| {' | '.join(cells)} |" for cells in rows]
        return "\n".join([markdown_text(self.caption), ""] * bool(self.caption) + lines) + "\n"

    def latex(self, title: str) -> str:
        """It needs the package booktabs. A long or wide table continues in further ones."""
        titles = [_header_lines(one) for one in self.header]
        by_column = zip(titles, *self.rows, strict=True)
        widths = [1 + max(map(len, [*lines, *cells])) for lines, *cells in by_column]
        cells = [
            [_stacked(lines, "lr"[n >= self.names]) for n, lines in enumerate(titles)],
            *self._cells(_latex_text, r"\textbf{{{}}}"),
        ]
        lines: list[str] = []
        for part in self._columns_that_fit(widths):
            across = sum(widths[n] for n in part)
            size = next((size for size, room in _LATEX_SIZES.items() if across <= room), r"\tiny")
            sides = "".join("lr"[n >= self.names] for n in part)
            header, *rows = (" & ".join(row[n] for n in part) + r" \\" for row in cells)
            for start in range(0, len(rows), ROWS_PER_PAGE):
                caption = f"{title}, continued." if lines else f"{title}. {self.caption}".strip()
                lines += [r"\begin{table}[htbp]", rf"\caption{{{_latex_text(caption)}}}"]
                lines += [rf"\centering{size}\setlength{{\tabcolsep}}{{3pt}}"]
                lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header, r"\midrule"]
                lines += [*rows[start : start + ROWS_PER_PAGE], r"\bottomrule", r"\end{tabular}"]
                lines += [r"\end{table}", ""]
        return "\n".join(lines)

    def _columns_that_fit(self, widths: Sequence[int]) -> list[list[int]]:
        """Runs of the figures' columns, each after the words' columns, that a page can hold."""
        parts = [list(range(self.names))]
        for column in range(self.names, len(widths)):
            across = sum(widths[n] for n in [*parts[-1], column])
            if across > max(_LATEX_SIZES.values()) and len(parts[-1]) > self.names:
                parts.append(list(range(self.names)))
            parts[-1].append(column)
        return parts

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            kinds = ["word" if n < self.names else "figure" for n in range(len(cells))]
            pairs = zip(kinds, cells, strict=True)
            return "<tr>" + "".join(f'<{tag} class="{k}">{c}</{tag}>' for k, c in pairs) + "</tr>"

        header = line([*map(html.escape, self.header)], "th")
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
