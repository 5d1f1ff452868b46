"""Closed-form learners at the seam, as a model would make and teach them."""

from dataclasses import replace

import numpy as np

from perdure.learners.base import Examples, Problem
from perdure.learners.registry import learner_settings
from teaching.lessons import blobs


def numbered(counts, seed=0, **shape):
    return blobs(dict(enumerate(counts)), seed, **shape)


def new(head, features, **problem):
    problem = Problem(features, **problem)
    return learner_settings(head).for_new_model(problem).learner(problem)


def examples(x, y, classes=None, weight=None):
    return Examples(x, y, classes or (y.shape[1] if y.ndim == 2 else y.max() + 1), weight)


def taught(head, x, y, weight=None, **problem):
    learner = new(head, x.shape[1], multi_label=y.ndim == 2, **problem)
    learner.teach([examples(x, y, weight=weight)])
    return learner


def taught_by_class(head, x, y, **problem):
    learner = new(head, x.shape[1], **problem)
    for label in range(y.max() + 1):
        learner.teach([examples(x[y == label], y[y == label])])
    return learner


def reloaded(learner, to_predict=False):
    skipped = learner.settings.for_learning if to_predict else ()
    state = {name: tensor.copy() for name, tensor in learner.state().items() if name not in skipped}
    for tensor in state.values():
        tensor.flags.writeable = False
    loaded = learner.settings.learner(replace(learner.problem, n_classes=len(learner.counts)))
    loaded.load_state(state)
    return loaded


def accuracy(learner, x, y):
    return (learner.logits(x).argmax(1) == y).mean()


def categories(codes):
    return (np.random.default_rng(0).choice([-1, 1], (codes.max() + 1, 32)) / 32**0.5)[codes]


def lwn(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
