"""Texts or pictures, from a list or a folder, as chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from perdure.data.chunks import COLUMN_OPTIONS, Chunk, Request, Source
from perdure.data.description import Role
from perdure.data.folders import all_pictures, labelled_pictures, refuse_wrong_level, subfolders
from perdure.data.labels import RowLabel
from perdure.data.limits import check_cell
from perdure.data.notices import Notices
from perdure.data.pictures import Picture, picture_name
from perdure.data.tables.columns import TEXTS_ALONE, main_text
from perdure.encoders.featuriser import Batch, Featuriser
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
    featuriser = Featuriser(name, roles, request, count if in_memory else None)
    columns = featuriser.description.inputs
    activity = f"Encoding {name}"
    absent = [column.name for column in columns if filled and column.name != filled.name]

    def batch(start: int, items: Sequence[Any], labels: Sequence[RowLabel | None]) -> Batch:
        empty: dict[Role, Any] = {"image": None}
        weights = request.weights
        return Batch(
            [(_shown(item),) for item in items],
            [[empty.get(c.role, "")] * len(items) if c.name in absent else items for c in columns],
            lambda row: f"item {start + row}",
            lambda share: request.progress(activity, start + round(share * len(items)), count),
            labels if labelled else None,
            None if weights is None else weights[start : start + len(items)],
        )

    def batches(notices: Notices) -> Iterator[Batch]:
        for column in absent:
            notices.add(TEXTS_ALONE, repr(column))
        remaining, start = iter(listing(notices)), 0
        while block := list(islice(remaining, featuriser.rows_at_once())):
            yield batch(start, [item for item, _ in block], [label for _, label in block])
            start += len(block)

    def chunks() -> Iterator[Chunk]:
        notices = Notices()
        return featuriser.chunks(batches(notices), notices)

    header = ("text",) if role == "text" else ("path",)
    return Source(name, featuriser.description, header, labelled, chunks)


def _shown(item: str | Picture | None) -> str:
    return "" if item is None else item if isinstance(item, str) else picture_name(item)
