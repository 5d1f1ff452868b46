"""Saving a source's features as an `.npz` file, without holding them in memory."""

import json
import shutil
import tempfile
import zipfile
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from perdure.inputs.chunks import Source
from perdure.storage import replacing


def save_features(path: Path, source: Source) -> tuple[int, int]:
    """Write `x`, `y` if there are labels, `rows`, any `paths` and `description`. Give x's shape."""
    description = source.description
    dtype = np.dtype("<f4" if description.encoder else "<f8")
    labels: list[str] = []
    paths: list[str] = []
    usable = []
    # An array's header holds its length, which is known only at the end.
    with replacing(path) as scratch, tempfile.TemporaryFile(dir=scratch.parent) as features:
        for chunk in source.chunks():
            features.write(chunk.features.astype(dtype).tobytes())
            labels += chunk.labels or []
            usable.append(chunk.usable)
            if source.header == ("path",) and description.kind == "images":
                paths += [cells[0] for cells in compress(chunk.cells, chunk.usable)]
        rows = np.flatnonzero(np.concatenate(usable))
        shape = (len(rows), description.n_features)
        others = {"y": np.array(labels), "rows": rows, "paths": np.array(paths)}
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
