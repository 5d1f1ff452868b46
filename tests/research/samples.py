"""Small tasks and data sets whose right answers are known."""

import numpy as np
import torch

from perdure.bench.data.dataset import Dataset
from perdure.task import Task

BODIES = ["mlp", "res", "hcn", "mhc:0.3"]
HEADS = [body + option for body in BODIES for option in ("", "+lwn", "+bn", "+ebm")]


def blobs(rows, features, classes, seed=0, dtype=torch.float64):
    """Rows around one centre per class. The centres are the same for every seed."""
    centres = np.random.default_rng(99).normal(size=(100, features))
    random = np.random.default_rng(seed)
    y = np.resize(np.array(classes), rows)
    x = centres[y] + 0.5 * random.normal(size=(rows, features))
    return torch.tensor(x, dtype=dtype), torch.tensor(y)


def task_for(seeds, x, y, outputs=None, epochs=1):
    return Task(y.expand(seeds, -1), x.__getitem__, outputs, epochs)


def only(classes, of):
    return torch.isin(torch.arange(of), torch.tensor(classes))


def shown(learner, task, x, y, position=0, epoch=0):
    """The batches in which a learner will meet its next task, for one of its seeds."""
    order = learner.network.order(task, epoch)[position]
    return [(x[rows], y[rows]) for rows in order.split(learner.settings.batch_size)]


def assert_same_weights(plain, head, tolerance=1e-10):
    for own, theirs in plain.pairs(head):
        torch.testing.assert_close(theirs, own, rtol=0, atol=tolerance)


def blob_dataset(classes=6, rows=120, features=12, name="blobs"):
    train, test = (blobs(rows, features, range(classes), s, torch.float32) for s in (0, 1))
    return Dataset(name, *(part.numpy() for part in (*train, *test)))


def save_npz(dataset, path):
    names = ("x_train", "y_train", "x_test", "y_test")
    np.savez(path, **{name: getattr(dataset, name) for name in names})
    return path
