"""Pictures in a folder or a list, as chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, islice, repeat, tee
from pathlib import Path

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.chunks import Chunk, Request, Source
from perdure.inputs.description import InputDescription
from perdure.inputs.encoders.loading import load_image_encoder
from perdure.inputs.encoders.running import encode_pictures
from perdure.inputs.folders import all_pictures, labelled_pictures, refuse_wrong_level, subfolders
from perdure.inputs.notices import Notices

_PICTURES_PER_CHUNK = 512

Listing = Callable[[Notices], Iterable[tuple[Path, str | None]]]
"""Lists the pictures with their labels anew, and notes what it passes over."""


def open_folder(folder: Path, request: Request) -> Source:
    labelled = request.label_use == "required" or (
        request.label_use == "optional"
        and all(picture.parent != folder for picture in all_pictures(folder, Notices()))
    )

    def listing(notices: Notices) -> Iterable[tuple[Path, str | None]]:
        if labelled:
            return labelled_pictures(folder, notices)
        return zip(all_pictures(folder, notices), repeat(None))

    if labelled:
        refuse_wrong_level(folder)
    skipped = Notices()
    count = sum(1 for _ in listing(skipped))
    if not count:
        example = folder / (subfolders(folder)[0].name if subfolders(folder) else "cat") / "1.jpg"
        layout = f" Each class needs a folder of its own, as in {example}." if labelled else ""
        raise PerdureError(f"Found no pictures to use in {folder}.{layout} {skipped}".strip())
    return _open(folder.resolve().name, listing, count, labelled, request)


def open_pictures(
    name: str, paths: Sequence[Path], labels: Sequence[str] | None, request: Request
) -> Source:
    if labels is None and request.label_use == "required":
        raise PerdureError(
            f"There is no label for {name}. Give a folder that holds a folder for each class or, "
            "in Python, a list of paths and a list of labels."
        )

    def listing(notices: Notices) -> Iterable[tuple[Path, str | None]]:
        return zip(paths, labels or repeat(None), strict=False)

    return _open(name, listing, len(paths), labels is not None, request)


def _open(name: str, listing: Listing, count: int, labelled: bool, request: Request) -> Source:
    request.require_kind("images", name)
    request.refuse_options("pictures", "label", "text", "ignore")
    options, known = request.options, request.known
    encoder = load_image_encoder(
        options.encoder, options.image_size, options.device, known.encoder if known else None
    )

    def encoded(notices: Notices) -> Iterator[tuple[Path, str | None, np.ndarray | None]]:
        ahead, behind = tee(listing(notices))
        features = encode_pictures(encoder, (path for path, _ in ahead), notices)
        for done, (row, (path, label)) in enumerate(zip(features, behind, strict=True), 1):
            request.progress(f"Encoding {name}", done, count)
            yield path, label, row

    def chunks() -> Iterator[Chunk]:
        notices, any_usable = Notices(), False
        pictures = encoded(notices)
        while block := list(islice(pictures, _PICTURES_PER_CHUNK)):
            paths, labels, rows = zip(*block, strict=True)
            usable = np.array([row is not None for row in rows])
            any_usable |= bool(usable.any())
            yield Chunk(
                [(str(path),) for path in paths],
                usable,
                np.array(list(compress(rows, usable)), np.float32).reshape(-1, encoder.width),
                list(compress(labels, usable)) if labelled else None,
            )
        if not any_usable:
            raise PerdureError(f"No picture could be read. {notices}")
        notices.warn()

    description = InputDescription("images", encoder.width, encoder=encoder.identity)
    return Source(name, description, ("path",), labelled, chunks)
