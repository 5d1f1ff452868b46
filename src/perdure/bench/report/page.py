"""One HTML page with its pictures inside, and no script."""

import base64
from collections.abc import Iterable
from html import escape

from perdure.bench.report.markup import Table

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
    "ACC is the mean final accuracy over all tasks. Average ACC is the mean, over the tasks, of "
    "the accuracy on all that had been seen, and anytime ACC the same over points of the stream. "
    "FA1 is the final accuracy on task 1. BWT is the mean change since each task was learnt, "
    "forgetting the mean fall from its best, and FWT the mean lead over no training just before "
    "it. All are in percent. A paired lead compares two settings seed by seed."
)


class Page:
    """Everything given to it is shown as text, whatever it spells."""

    def __init__(self) -> None:
        self._links: list[str] = []
        self._parts: list[str] = []

    def section(self, name: str, title: str, notes: Iterable[str]) -> None:
        self._links.append(f'<a href="#{escape(name)}">{escape(title)}</a>')
        self._parts.append(f'<h2 id="{escape(name)}">{escape(title)}</h2>')
        if items := "".join(f"<li>{escape(note)}</li>" for note in dict.fromkeys(notes)):
            self._parts.append(f'<ul class="notes">{items}</ul>')

    def heading(self, title: str) -> None:
        self._parts.append(f"<h3>{escape(title)}</h3>")

    def table(self, table: Table) -> None:
        self._parts.append(table.html())

    def picture(self, png: bytes, description: str) -> None:
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        self._parts.append(f'<img alt="{escape(description)}" src="{source}">')

    def html(self) -> str:
        contents = f"<nav>{''.join(self._links)}</nav>" if len(self._links) > 1 else ""
        body = "\n".join(self._parts)
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{TITLE}</title><style>{STYLE}</style></head>\n"
            f"<body><h1>{TITLE}</h1><p>{LEGEND}</p>{contents}\n{body}\n</body></html>\n"
        )
