"""Rows written out: their features as an `.npz` file, or their pictures in a folder per class."""

import filecmp
import hashlib
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from perdure.analysis.answers import Answer, Answers
from perdure.analysis.batches import batches, pictures_of
from perdure.core.record import names_of
from perdure.data.rows import Rows, Source
from perdure.errors import PerdureError
from perdure.storage import PathLike, replacing

# What some system forbids in a name, would hide the folder, or takes for a device.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).', re.I
)
_NAME_BYTES = 200


def save_features(path: Path, source: Source) -> tuple[int, int]:
    """Write `x`, `rows`, `description` and any `y`, `weights` and `paths`. Give x's shape.

    With several labels, each row's `y` is a JSON list of their names.
    """
    description = source.description
    dtype = np.dtype("<f4" if description.encoder else "<f8")
    labels: list[str] = []
    paths: list[str] = []
    weights: list[float] = []
    indices = []
    # An array's header holds its length, which is known only at the end.
    with replacing(path) as scratch, tempfile.TemporaryFile(dir=scratch.parent) as features:
        for batch in batches(source):
            features.write(batch.features.astype(dtype).tobytes())
            given, pictures = batch.rows.labels or [], pictures_of(source, batch.rows) or ()
            labels += map(json.dumps, given) if description.multi_label else given
            weights += [] if batch.rows.weights is None else batch.rows.weights.tolist()
            paths += [str(one) if isinstance(one, Path) else "" for one in pictures]
            indices.append(batch.indices)
        rows = np.concatenate(indices)
        shape = (len(rows), description.n_features)
        others = {"y": np.array(labels), "rows": rows, "paths": np.array(paths)}
        others["weights"] = np.array(weights)
        others["description"] = np.array([json.dumps(description.to_json())])
        with zipfile.ZipFile(scratch, "w") as archive:
            with archive.open("x.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                features.seek(0)
                shutil.copyfileobj(features, member)
            for name, values in others.items():
                if len(values):
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, values, allow_pickle=False)
    return shape


def sorted_into(answers: Answers, data: Any, folder: PathLike, unknown: str) -> Answers:
    """The same answers, which copy each picture into its class's folder as they are read."""
    target = Path(folder).expanduser()
    answers.require_free(unknown)
    for one in data if isinstance(data, list | tuple) else [data]:
        is_folder = isinstance(one, str | os.PathLike) and os.path.isdir(os.path.expanduser(one))  # noqa: PTH111, PTH112
        if is_folder and target.resolve().is_relative_to(Path(one).expanduser().resolve()):
            raise PerdureError(
                f"{folder} is inside {one}, so the copies would be sorted too. Choose a folder "
                "outside it."
            )

    def copy(rows: Rows, found: Sequence[Answer]) -> None:
        if (pictures := pictures_of(answers._source, rows)) is None:
            raise PerdureError("Only pictures can be sorted into folders, and this data has none.")
        for picture, answer in zip(pictures, found, strict=True):
            if isinstance(picture, Path) and answer.ranking and picture.is_file():
                for name in names_of(answer.label or unknown):
                    _copy(picture, target / folder_name(name))

    return replace(answers, _watch=copy)


def folder_name(label: str) -> str:
    """One folder's name, which cannot lead elsewhere. What is unsafe is spelt as in a URL."""
    name = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", label)
    if len(whole := name.encode()) <= _NAME_BYTES:
        return name
    return f"{whole[:_NAME_BYTES].decode(errors='ignore')}-{hashlib.sha256(whole).hexdigest()[:8]}"


def _copy(picture: Path, folder: Path) -> None:
    """Under its own name or a numbered one, unless it is there already."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        target = folder / (
            picture.name if number == 1 else f"{picture.stem}-{number}{picture.suffix}"
        )
        try:
            target.touch(exist_ok=False)
        except FileExistsError:
            if target.is_file() and filecmp.cmp(picture, target, shallow=False):
                return
        else:
            try:
                shutil.copy2(picture, target)
            except BaseException:
                target.unlink()
                raise
            return
