"""What it costs to show an encoder whole pictures, instead of cropping them as it was published.

    python benchmarks/encoding_whole.py FOLDER [--encoder facebook/dinov2-small]

FOLDER holds a folder for each class. For each number of pictures per class, 200 draws are taught to
a nearest-mean classifier, which is scored on the other pictures. Both sides get the same draws.
"""

import argparse
from pathlib import Path

import numpy as np

from perdure.data.rows import Notices
from perdure.encoders.loading import load_image_encoder
from perdure.encoders.pictures import encode_pictures

DRAWS = 200


def accuracy(features, labels, each, seed):
    random = np.random.default_rng(seed)
    rows = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    taught = np.array([random.choice(of_class, each, replace=False) for of_class in rows])
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    distances = np.linalg.norm(features[:, None] - features[taught].mean(1), axis=2)
    return 100 * np.delete(distances.argmin(1) == labels, taught.ravel()).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    print(f"{len(paths)} pictures; accuracy with 1, 5 and 15 of each class")
    for name, crop in (("cropped", True), ("whole", False)):
        encoder = load_image_encoder(arguments.encoder, crop=crop)
        features = np.array(list(encode_pictures(encoder, paths, Notices())))
        scores = [[accuracy(features, labels, n, s) for s in range(DRAWS)] for n in (1, 5, 15)]
        print(f"{name:8}", np.mean(scores, axis=1).round(1))


if __name__ == "__main__":
    main()
