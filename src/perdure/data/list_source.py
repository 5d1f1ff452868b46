"""Texts or pictures, from a list or a folder, as chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from perdure.data.description import Column, Role
from perdure.data.folders import all_pictures, labelled_pictures, refuse_wrong_level, subfolders
from perdure.data.labels import RowLabel
from perdure.data.limits import check_cell
from perdure.data.notices import Notices
from perdure.data.pictures import Picture, picture_name
from perdure.data.rows import COLUMN_OPTIONS, Request, Rows, Source, rows_at_once, wanted_rows
from perdure.data.tables.columns import TEXTS_ALONE, main_text
from perdure.errors import PerdureError

Listing = Callable[[Notices], Iterable[tuple[Any, RowLabel | None]]]
"""Lists the items with their labels anew, and notes what it passes over."""


def open_folder(folder: Path, request: Request) -> Source:
    labelled = request.needs_labels or (
        request.label_use == "optional"
        and all(picture.parent != folder for picture in all_pictures(folder, Notices()))
    )

    def listing(notices: Notices) -> Iterable[tuple[Path, RowLabel | None]]:
        if not labelled:
            return zip(all_pictures(folder, notices), repeat(None))
        found = labelled_pictures(folder, notices)
        return ((path, (name,)) for path, name in found) if request.multi_label else found

    if labelled:
        refuse_wrong_level(folder)
    skipped = Notices()
    count = sum(1 for _ in listing(skipped))
    if not count:
        example = folder / (subfolders(folder)[0].name if subfolders(folder) else "cat") / "1.jpg"
        layout = f" Each class needs a folder of its own, as in {example}." if labelled else ""
        raise PerdureError(f"Found no pictures to use in {folder}.{layout} {skipped}".strip())
    return _open(folder.resolve().name, "image", listing, count, labelled, request, False)


def open_pictures(name: str, pictures: Sequence[Picture | None], request: Request) -> Source:
    if request.labels is None and request.needs_labels:
        raise PerdureError(
            f"There is no label for {name}. Give a folder that holds a folder for each class, a "
            "table of pictures and labels or, in Python, a list of pictures and a list of labels."
        )
    return _open_list(name, "image", pictures, request)


def open_texts(texts: Sequence[str], request: Request) -> Source:
    if request.labels is None and request.needs_labels:
        raise PerdureError("A list of texts needs a list of labels.")
    for position, text in enumerate(texts):
        check_cell(len(text), f"Item {position}")
    return _open_list("the list of texts", "text", texts, request)


def _open_list(name: str, role: Role, items: Sequence[Any], request: Request) -> Source:
    def listing(notices: Notices) -> Iterable[tuple[Any, RowLabel | None]]:
        return zip(items, request.labels or repeat(None), strict=False)

    in_memory = not any(isinstance(item, Path) for item in items)
    return _open(name, role, listing, len(items), request.labels is not None, request, in_memory)


def _open(
    name: str,
    role: Role,
    listing: Listing,
    count: int,
    labelled: bool,
    request: Request,
    in_memory: bool,
) -> Source:
    known, kind = request.known, "text" if role == "text" else "images"
    filled = main_text(known.inputs) if known and role == "text" else None
    if known and known.kind != kind and not filled:
        raise PerdureError(f"The model takes {known.holds}, but {name} holds {kind}.")
    request.refuse_options(name, *COLUMN_OPTIONS, "no_header")
    roles = [(column.name, column.role) for column in known.inputs] if known else [("", role)]
    description = request.describe(name, roles)
    absent = [c.name for c in description.inputs if filled and c.name != filled.name]

    def values(column: Column, items: list[Any]) -> Any:
        if column.name not in absent:
            return items
        if column.role == "number":
            return np.full(len(items), np.nan)
        return [None if column.role == "image" else ""] * len(items)

    def rows() -> Iterator[Rows]:
        for column in absent:
            request.notices.add(TEXTS_ALONE, repr(column))
        remaining, start = iter(listing(request.notices)), 0
        while block := list(islice(remaining, rows_at_once(description))):
            items, stop = [item for item, _ in block], start + len(block)
            labels = [label for _, label in block] if labelled else None
            weights = None if request.weights is None else request.weights[start:stop]
            yield Rows(
                np.arange(start, stop),
                [(_shown(item),) for item in items],
                tuple(values(column, items) for column in description.inputs),
                wanted_rows(len(items), labels, weights),
                labels,
                weights,
            )
            request.progress(f"Encoding {name}", start := stop, count)

    header, length = ("text",) if role == "text" else ("path",), count if in_memory else None
    return Source(name, description, header, labelled, rows, unit="item", length=length)


def _shown(item: str | Picture | None) -> str:
    return "" if item is None else item if isinstance(item, str) else picture_name(item)
