"""Explanations as HTML, for a notebook or a file. It has no script, and loads nothing."""

import io
from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perdure.analysis.answers import as_cell, image_html
from perdure.data.description import Column, InputDescription
from perdure.data.pictures import open_picture
from perdure.errors import PerdureError
from perdure.storage import PathLike, require_replaceable, write_atomically

if TYPE_CHECKING:
    from perdure.analysis.explain import Explanation, Reason

_COLUMNS_SHOWN = 12
_GENERATOR = '<meta name="generator" content="perdure">'
_PAGE = f"""<!doctype html><html lang="en"><meta charset="utf-8">{_GENERATOR}
<meta name="viewport" content="width=device-width"><title>Why these answers</title>
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<body style="font:16px/1.5 system-ui,sans-serif;max-width:52em;margin:2em auto;padding:0 1em">
<h1>Why these answers</h1>"""
_STYLE = """<style>
.perdure section {border-top:1px solid #8886;padding:.4em 0 1em;overflow-wrap:anywhere}
.perdure h3 {margin:.4em 0}
.perdure small {font-weight:normal;opacity:.75}
.perdure p {margin:.4em 0;white-space:pre-wrap}
.perdure mark {color:inherit;border-radius:3px;padding:1px 2px}
.perdure .named {outline:2px solid #0a6cbd;outline-offset:-1px}
.perdure td {padding:2px 1em 2px 0;text-align:left;vertical-align:top}
.perdure td + td {overflow-wrap:normal}
.perdure figure {position:relative;display:inline-block;margin:0;line-height:0}
.perdure figure mark {position:absolute;box-sizing:border-box;border-radius:0}
</style>"""


def explanations_html(
    description: InputDescription, explanations: Iterable["Explanation"], most: int | None = None
) -> str:
    shown = [_explanation(description.inputs, one) for one in islice(explanations, most)]
    more = f" At most {most} rows are drawn here." * (len(shown) == most)
    return (
        f'<div class="perdure tex2jax_ignore mathjax_ignore">{_STYLE}<p>'
        f'<mark style="{_shade(1)}">Blue</mark> speaks for the answer, and '
        f'<mark style="{_shade(-1)}">orange</mark> against it. The strongest reasons are framed.'
        f"{more}</p>{''.join(shown)}</div>"
    )


def _explanation(columns: Sequence[Column], one: "Explanation") -> str:
    if one.best is None:
        return f"<section><h3>Not usable</h3><p>{escape(', '.join(one.cells))}</p></section>"
    title = as_cell(one.label) or f"No answer. Nearest: {one.best}"
    shares = one.confidence if isinstance(one.confidence, list) else [one.confidence]
    facts = [f"{share:.0%}" for share in shares]
    if one.rival or len(shares) > 1:
        facts.append(f"rather than {one.rival}" if one.rival else f"explained for {one.best}")
    strongest = max((abs(reason.weight) for reason in one.reasons), default=0) or 1
    named = one.reasons[: len(one.because)]

    def mark(reason: "Reason", content: str = "", style: str = "") -> str:
        return (
            f'<mark class="{"named" * (reason in named)}" title="{reason.weight:+.3f}" '
            f'style="{_shade(reason.weight / strongest)};{style}">{escape(content)}</mark>'
        )

    parts, values = [], {}
    for at, (column, value) in enumerate(zip(columns, one.inputs, strict=False)):
        if not column.encoder or isinstance(value, float):
            values[column.name or str(at)] = value
            continue
        reasons = [reason for reason in one.reasons if reason.column == column.name]
        if column.role == "text":
            pieces, done = [], 0
            for (start, stop), word in sorted((span, x) for x in reasons for span in x.spans):
                pieces += [escape(value[done:start]), mark(word, value[start:stop])]
                done = stop
            parts.append(f'<p dir="auto">{"".join(pieces)}{escape(value[done:])}</p>')
        elif value is not None:
            boxes = (mark(x, style=_placed(*x.box)) for x in reasons if x.box)
            parts.append(f"<figure>{_picture(value, column, 280)}{''.join(boxes)}</figure>")
    plain = [x for x in one.reasons if x.column in values and not (x.spans or x.box)]
    plain = sorted(plain, key=lambda x: (x not in named, -abs(x.weight)))[:_COLUMNS_SHOWN]
    plain.sort(key=lambda x: -x.weight)
    parts.append(_grid([mark(x, x.name), escape(_value(values[x.column]))] for x in plain))
    if one.examples:
        parts.append("<p><small>The taught rows that pushed it most</small></p>")
        parts.append(
            _grid(
                [_example(columns, x.inputs, x.cells), escape(as_cell(x.label)), f"{x.weight:+.3f}"]
                for x in one.examples
            )
        )
    heading = f"<h3>{escape(title)} <small>{escape(', '.join(facts))}</small></h3>"
    return f"<section>{heading}{''.join(parts)}</section>"


def _example(columns: Sequence[Column], inputs: Sequence[Any], cells: Sequence[str]) -> str:
    shown = [
        escape(value) if column.role == "text" else _picture(value, column, 80)
        for column, value in zip(columns, inputs, strict=False)
        if column.encoder and value is not None and not isinstance(value, float)
    ]
    return " ".join(shown) or escape(", ".join(cells))


def _value(value: float | str) -> str:
    shown = value if isinstance(value, str) else f"{value:.10g}".replace("nan", "")
    return shown or "(empty)"


def _grid(rows: Iterable[Sequence[str]]) -> str:
    lines = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return lines and f"<table>{lines}</table>"


def _shade(share: float) -> str:
    return f"background:rgba({'30,144,255' if share > 0 else '255,140,0'},{0.5 * abs(share):.2f})"


def _placed(left: float, top: float, right: float, bottom: float) -> str:
    return f"left:{left:.0%};top:{top:.0%};width:{right - left:.0%};height:{bottom - top:.0%}"


def _picture(picture: Any, column: Column, side: int) -> str:
    from PIL.ImageOps import contain

    image = open_picture(picture, bit_depth=column.encoder.bit_depth if column.encoder else None)
    contain(image, (side, side)).save(file := io.BytesIO(), "JPEG", quality=85)
    return image_html(file.getvalue(), "jpeg")


def require_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise PerdureError(f"The page's name must end in .html, unlike {path}.")
    require_replaceable(
        path, "a page of perdure's", lambda x: _GENERATOR.encode() in x.read_bytes()
    )


def save_page(path: PathLike, body: str) -> None:
    require_page_name(path := Path(path).expanduser())
    write_atomically(path, f"{_PAGE}{body}\n".encode(errors="replace"))
