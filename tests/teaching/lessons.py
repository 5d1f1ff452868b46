"""Small data whose classes are easy to tell apart, and ways to look inside a model file."""

import csv
import io
import json

import numpy as np
import torch
from safetensors import safe_open

from perdure.store import model_file

WIDTH = 96


def blobs(counts, seed=0, features=64, spread=0.5):
    """`counts[label]` rows around a centre that depends on the label alone."""
    random = np.random.default_rng(seed)
    labels = [label for label, count in counts.items() for _ in range(count)]
    centres = {
        label: np.random.default_rng(list(str(label).encode())).normal(size=features)
        for label in counts
    }
    x = np.array([centres[label] for label in labels])
    return x + spread * random.normal(size=x.shape), np.array(labels)


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def table(path, counts, seed=0, features=4, spread=0.05):
    """A CSV file of all-positive numbers, which are scaled by column."""
    x, y = blobs(counts, seed, features, spread)
    header = [*(f"f{column}" for column in range(features)), "label"]
    return write_rows(path, [header, *([*row + 9, label] for row, label in zip(x, y, strict=True))])


def arrays(path, counts, seed=0, **shape):
    x, y = blobs(counts, seed, **shape)
    np.savez(path, x=x, y=y)
    return path


def parsed(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def stored(path):
    """The record and the tensors, read by safetensors itself."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["model"]), tensors


def same_state(first, second):
    (record, tensors), (other_record, others) = stored(first), stored(second)
    return (
        record["labels"] == other_record["labels"]
        and tensors.keys() == others.keys()
        and all(_alike(tensors[name], others[name]) for name in tensors.keys() - {"history"})
    )


def _alike(tensor, other):
    # Each save factorises a small model's scatter anew, which rounds.
    if tensor.dtype == torch.float64 and tensor.shape == other.shape:
        return torch.allclose(tensor, other, rtol=0, atol=1e-9)
    return torch.equal(tensor, other)


def forge(path, change):
    """Alter a model file and give it a valid checksum, as its author could."""
    record, tensors = stored(path)
    change(record, tensors)
    path.write_bytes(
        model_file.packed(json.dumps(record), {n: t.numpy() for n, t in tensors.items()})
    )
