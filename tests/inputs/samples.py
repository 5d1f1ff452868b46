"""Small files to read, and all that a source gives for them."""

import warnings
from types import SimpleNamespace

import numpy as np
from PIL import Image

from perdure.data.options import ReadOptions
from perdure.encoders.featuriser import open_source
from perdure.errors import PerdureWarning


def read(
    data, *, labels=None, weights=None, known=None, classes=(), label_use="required", **options
):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PerdureWarning)
        source = open_source(
            data,
            ReadOptions(**options),
            labels=labels,
            weights=weights,
            known=known,
            classes=classes,
            label_use=label_use,
        )
        parts = list(source.rows())
        used = [rows.take(rows.usable) for rows in parts]
        features = [source.featurise(rows) for rows in used]
    return SimpleNamespace(
        description=source.description,
        header=source.header,
        features=np.concatenate(features),
        labels=[label for rows in used for label in rows.labels or ()],
        weights=[w for rows in used if rows.weights is not None for w in rows.weights],
        identities=[one for rows in used for one in source.identities(rows)],
        inputs=[rows.inputs for rows in used],
        roles={column.name: column.role for column in source.description.inputs},
        positions=[position for rows in parts for position in rows.positions.tolist()],
        cells=[list(cells) for rows in parts for cells in rows.cells],
        usable=[bool(usable) for rows in parts for usable in rows.usable],
        said=" ".join(str(w.message) for w in caught if w.category is PerdureWarning),
    )


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def noise(seed, height=40, width=48):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def picture(path, seed=0, **size):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(seed, **size)).save(path)
    return path


def class_folders(root, names, each=2, seed=0):
    for number, name in enumerate(names):
        for at in range(each):
            picture(root / name / f"{at}.png", [seed, number, at])
    return root
