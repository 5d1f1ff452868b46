"""An edit to a user's code is never answered with the old result."""

import importlib
import sys
import threading
from dataclasses import dataclass, replace

import pytest
from torch import nn

import perdure
from perdure.bench.report.summary import read_summary
from research.samples import blob_dataset

SMALL = perdure.Experiment("split", data=blob_dataset(), heads="mlp", seeds=1, hidden=8)

HELPERS = """
def by_module(x): return x * 1
def by_name(x): return x * 2
def by_inner_import(x): return x * 3
"""
OWN = """
import functools
from dataclasses import dataclass
import torch, perdure
import own_helpers
from own_helpers import by_name

SCALE = {"loss": 4}

@functools.cache
def cached(): return 5

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = 6
    def forward(self, x): return x.relu() * self.slope

def head(features, classes):
    return torch.nn.Sequential(Block(), torch.nn.Linear(features, classes))

@dataclass(frozen=True)
class Base(perdure.Method):
    @property
    def inherited(self): return 7
    @staticmethod
    @torch.no_grad()
    def decorated(by=8): return [by * 9 for _ in "a"][0]

@dataclass(frozen=True)
class Mine(Base):
    def loss(self, network, batch):
        from own_inner import by_inner_import
        loss = by_inner_import(own_helpers.by_module(by_name(network.loss(batch))))
        return loss * SCALE["loss"] * cached() * self.inherited * self.decorated() / 1e5
"""


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Gives the experiment of the files above, after an edit."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"own_helpers": HELPERS, "own_inner": HELPERS, "own_code": OWN}

    def write(name="", old="", new=""):
        for one, text in files.items():
            assert one != name or old in text
            (tmp_path / f"{one}.py").write_text(text.replace(old, new) if one == name else text)
            monkeypatch.delitem(sys.modules, one, raising=False)
        importlib.invalidate_caches()
        own = importlib.import_module("own_code")
        return replace(SMALL, heads=own.head, methods=own.Mine())

    return write


def key(experiment):
    return experiment.settings(experiment.data)[0].key


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        *(("own_helpers", f"* {n}", "* 0") for n in (1, 2)),
        ("own_inner", "* 3", "* 0"),
        *(("own_code", old, f"{old}0") for old in (": 4", "n 5", "= 6", "n 7", "=8", "* 9")),
        ("own_code", "relu", "tanh"),
    ],
)
def test_an_edit_to_anything_that_is_reached_changes_the_key(written, name, old, new):
    assert key(written()) != key(written(name, old, new))


def test_comments_and_code_that_is_not_reached_do_not(written):
    before = key(written())
    assert key(written("own_code", "SCALE = ", "# Why.\nUNUSED = 1\nSCALE = ")) == before


def test_the_edited_code_takes_the_old_codes_row(written, tmp_path):
    (before,) = perdure.run(written(), tmp_path / "out", jobs=1)
    (after,) = perdure.run(written("own_helpers", "* 1", "* 0"), tmp_path / "out", jobs=1)
    (row,) = read_summary(tmp_path / "out" / "summary.csv")
    assert row.by_seed["acc"] == pytest.approx(after.by_seed(), abs=1e-3)
    assert after.by_seed() != before.by_seed()


LOCK = threading.Lock()


@dataclass(frozen=True)
class Locking(perdure.Method):
    def begin(self, network, task):
        assert not LOCK.locked()


@dataclass(frozen=True)
class Evaluating(perdure.Method):
    def loss(self, network, batch):
        return eval("network.loss(batch)")


@pytest.mark.parametrize(("method", "why"), [(Locking(), "lock"), (Evaluating(), "eval")])
def test_code_without_a_fingerprint_says_so_and_is_not_reused(method, why):
    with pytest.warns(perdure.PerdureWarning, match=f"trained again each time.*{why}"):
        keys = {key(replace(SMALL, methods=method)) for _ in range(2)}
    assert len(keys) == 2


def test_a_module_instance_is_said_to_start_every_seed_alike():
    with pytest.warns(perdure.PerdureWarning, match="same weights.*Give a function"):
        perdure.run(replace(SMALL, heads=nn.Linear(12, 6), seeds=2), jobs=1)
