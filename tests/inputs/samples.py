"""Small files to read, and all that a source gives for them."""

import warnings
from types import SimpleNamespace

import numpy as np
from PIL import Image

from perdure.data.rows import ReadOptions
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
        chunks = list(source.chunks())
    return SimpleNamespace(
        description=source.description,
        header=source.header,
        features=np.concatenate([chunk.features for chunk in chunks]),
        labels=[label for chunk in chunks for label in chunk.labels or ()],
        weights=[w for chunk in chunks if chunk.weights is not None for w in chunk.weights],
        roles={column.name: column.role for column in source.description.inputs},
        cells=[list(cells) for chunk in chunks for cells in chunk.cells],
        usable=[bool(usable) for chunk in chunks for usable in chunk.usable],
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
