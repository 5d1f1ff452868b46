"""Saving a source's features as an `.npz` file, without holding them in memory."""

import json
import shutil
import tempfile
import zipfile
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from perdure.data.rows import Source
from perdure.storage import replacing


def save_features(path: Path, source: Source) -> tuple[int, int]:
    """Write `x`, `rows`, `description` and any `y`, `weights` and `paths`. Give x's shape.

    With several labels, each row's `y` is a JSON list of their names.
    """
    description = source.description
    dtype = np.dtype("<f4" if description.encoder else "<f8")
    labels: list[str] = []
    paths: list[str] = []
    weights: list[float] = []
    usable = []
    # An array's header holds its length, which is known only at the end.
    with replacing(path) as scratch, tempfile.TemporaryFile(dir=scratch.parent) as features:
        for chunk in source.chunks():
            features.write(chunk.features.astype(dtype).tobytes())
            given = chunk.labels or []
            labels += map(json.dumps, given) if description.multi_label else given
            weights += [] if chunk.weights is None else chunk.weights.tolist()
            usable.append(chunk.usable)
            paths += [str(path or "") for path in compress(chunk.pictures or (), chunk.usable)]
        rows = np.flatnonzero(np.concatenate(usable))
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
