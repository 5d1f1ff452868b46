"""Features that are already numbers, in an `.npz` file with `x` and `y`."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.arrays import array_names, check_finite, check_labels, check_numeric, find_array
from perdure.inputs.chunks import Chunk, Request, Source, rows_per_chunk
from perdure.inputs.description import InputDescription
from perdure.inputs.labels import label_text
from perdure.inputs.limits import check_features


def open_arrays(path: Path, request: Request) -> Source:
    present = {name.lower() for name in array_names(path)}
    if "x_train" in present and "x" not in present:
        raise PerdureError(
            f"{path} holds a training and a test part, which is what `perdure run` takes. Save "
            "one part on its own: numpy.savez(name, x=x_train, y=y_train)."
        )
    request.refuse_options(path, "label", "text", "ignore", "encoder", "image_size")
    x = find_array(path, "x")
    check_numeric(x)
    if len(x.shape) != 2:
        raise PerdureError(f"{x.name!r} in {path} must be [rows, features], not {x.shape}.")
    check_features(x.shape[1], str(path))
    y = None
    if request.label_use == "required" or (request.label_use == "optional" and "y" in present):
        y = find_array(path, "y")
        check_labels(y, x)
    stored = _stored_description(path) if "description" in present else None
    description = request.known or stored or InputDescription("numbers", x.shape[1])
    if x.shape[1] != description.n_features:
        raise PerdureError(
            f"{path} has {x.shape[1]:,} features in a row, but {description.n_features:,} are "
            "expected."
        )
    # A model that was taught bare arrays knows nothing to compare with.
    comparable = description.encoder or description.columns
    if stored and comparable and (why := description.difference(stored)):
        raise PerdureError(f"The features in {path} do not fit the model: {why}.")

    def chunks() -> Iterator[Chunk]:
        size = rows_per_chunk(x.shape[1])
        precision = np.float32 if np.can_cast(x.dtype, np.float32) else np.float64
        label_blocks = y.blocks(size) if y else None
        for number, block in enumerate(x.blocks(size)):
            rows = range(number * size, number * size + len(block))
            check_finite(block, f"In {path}, {x.name}", rows.start)
            labels = None
            if label_blocks:
                stored_labels = zip(rows, next(label_blocks).reshape(-1), strict=True)
                labels = [label_text(raw, f"In {path}, y[{row}]") for row, raw in stored_labels]
            features = block.astype(precision, copy=False)
            yield Chunk([(str(row),) for row in rows], np.ones(len(rows), bool), features, labels)
            request.progress(f"Reading {path.name}", rows.stop, len(x))

    return Source(path.name, description, ("row",), y is not None, chunks)


def _stored_description(path: Path) -> InputDescription | None:
    """What `embed` wrote. Anything else of that name is the user's own, and is left alone."""
    try:
        stored = json.loads(str(find_array(path, "description").read().item()))
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(stored, dict) and "n_features" in stored
    return InputDescription.from_json(stored) if is_ours else None
