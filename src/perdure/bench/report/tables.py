"""Rows as a table of text, and that table as Markdown, LaTeX or HTML."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perdure.bench.summary import Row

METRIC_TITLES = {
    "acc": "ACC",
    "fa1": "FA1",
    "bwt": "BWT",
    "fwt": "FWT",
    "forgetting": "Forgetting",
    "loss": "Mean loss",
    "gradient_e3": "Mean gradient × 1,000",
    "diff_act": "Diff_act",
    "diff_act_per_unit": "Diff_act per unit",
}
SMALL_METRICS = ("loss", "gradient_e3", "diff_act_per_unit")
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


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `names` columns are words, and the others are figures."""

    header: list[str]
    rows: list[list[str]]
    names: int
    caption: str = ""

    def markdown(self) -> str:
        rule = ["---" if n < self.names else "---:" for n in range(len(self.header))]
        header, *rows = ([markdown_text(c) for c in row] for row in (self.header, *self.rows))
        lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]
        return "\n".join([markdown_text(self.caption), ""] * bool(self.caption) + lines) + "\n"

    def latex(self, title: str) -> str:
        """It needs the package booktabs."""
        header, *rows = (
            " & ".join(map(_latex_text, r)) + r" \\" for r in (self.header, *self.rows)
        )
        columns = "l" * self.names + "r" * (len(self.header) - self.names)
        caption = _latex_text(f"{title}. {self.caption}".strip())
        opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
        body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
        return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            kinds = ["word" if n < self.names else "figure" for n in range(len(cells))]
            pairs = zip(kinds, map(html.escape, cells), strict=True)
            return "<tr>" + "".join(f'<{tag} class="{k}">{c}</{tag}>' for k, c in pairs) + "</tr>"

        body = "\n".join(line(row, "td") for row in self.rows)
        return (
            f'<div class="table"><table><caption>{html.escape(self.caption)}</caption>\n'
            f"<thead>{line(self.header, 'th')}</thead>\n<tbody>{body}</tbody></table></div>"
        )


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|<>&$])", r"\\\1", text).replace("\n", " ")


def _latex_text(text: str) -> str:
    return "".join(LATEX_SPELLINGS.get(character, character) for character in text)


def table_of(rows: Sequence[Row]) -> Table:
    """One benchmark's rows. What is the same for all of them is said once, in the caption."""
    columns: dict[str, Callable[[Row], str]] = {"Head": lambda row: row.head}
    shared = []
    for title, read, phrase in _SETTINGS:
        values = {read(row) for row in rows} - {""}
        if len(values) > 1:
            columns[title] = read
        shared += [phrase.format(*values)] if len(values) == 1 else []
    names = len(columns)
    for metric in dict.fromkeys(metric for row in rows for metric in row.by_seed):
        columns |= _metric_columns(metric, rows)
    if any(row.about.get("state_bytes") for row in rows):
        columns["State"] = lambda row: size_text(row.about["state_bytes"])
    if any(row.diverged for row in rows):
        columns["Diverged"] = lambda row: f"{row.diverged} of {len(row.seeds)}" * bool(row.diverged)
    cells = [[read(row) for read in columns.values()] for row in rows]
    caption = f"{', '.join(shared)}. ± is the 95% t-interval over seeds."
    return Table(list(columns), cells, names, caption[0].upper() + caption[1:])


def _metric_columns(metric: str, rows: Sequence[Row]) -> dict[str, Callable[[Row], str]]:
    title, decimals = METRIC_TITLES.get(metric, metric), 3 if metric in SMALL_METRICS else 1
    columns: dict[str, Callable[[Row], str]] = {
        title: lambda row: f"{row.interval(metric):.{decimals}f}"
    }
    if any(metric in row.published for row in rows):
        columns[f"Published {title}"] = lambda row: (
            f"{row.published[metric]:.1f}" if metric in row.published else ""
        )
    if metric == "acc" and (others := [row.baseline for row in rows if row.baseline]):
        heads = {other.head for other in others}
        is_within_head = {row.head for row in rows} == heads
        against = others[0].label(rows) if is_within_head else " or ".join(sorted(heads))
        columns[f"Paired lead over {against}"] = lambda row: (
            f"{row.lead_over(row.baseline):+.1f}" if row.baseline else ""
        )
    return columns


def size_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def _task_id(row: Row) -> str:
    if not row.about.get("protocol"):
        return ""
    return "given" if row.about["task_id"] else "not given"


# A column's title, how to read it, and how the caption says it if it never changes.
_SETTINGS: list[tuple[str, Callable[[Row], str], str]] = [
    ("Method", lambda row: row.method, "method {}"),
    ("Rate", lambda row: f"{row.about['lr']:g}" if row.about.get("lr") else "", "learning rate {}"),
    ("Tasks", lambda row: str(row.about.get("tasks") or ""), "{} tasks"),
    ("Protocol", lambda row: row.about.get("protocol") or "", "{} protocol"),
    ("Task id", _task_id, "task id {}"),
    ("Seeds", lambda row: str(len(row.seeds)), "{} seed(s)"),
]
