"""Real processes that are killed, interrupted or run at once."""

import itertools
import random
import shutil
import signal
import time

import pytest

from perdure.model import Model
from teaching.lessons import arrays, same_state


@pytest.fixture
def learning(tmp_path, processes):
    """A command that turns the model `old` into `new`, and the seconds that it took."""
    model = Model(width=512)
    model.learn(arrays(tmp_path / "first.npz", {"a": 5}))
    model.save(tmp_path / "oldest")
    model.learn(arrays(tmp_path / "first.npz", {"b": 5}))
    model.save(tmp_path / "old")
    shutil.copy(tmp_path / "old", tmp_path / "m")
    command = ["learn", tmp_path / "m", arrays(tmp_path / "second.npz", {"c": 5})]
    processes(["info", tmp_path / "m"])  # The first answer waits for the imports.
    start = time.perf_counter()
    assert processes(command)[0][0] == 0
    (tmp_path / "m").rename(tmp_path / "new")
    return command, time.perf_counter() - start


def version(folder):
    Model.load(folder / "m")
    (found,) = [name for name in ("old", "new") if same_state(folder / "m", folder / name)]
    return found


def restart(folder):
    (folder / "m").unlink(missing_ok=True)
    shutil.copy(folder / "old", folder / "m")
    (folder / "m.previous").unlink(missing_ok=True)
    shutil.copy(folder / "oldest", folder / "m.previous")


def test_fifty_kills_each_leave_the_whole_old_or_new_model(tmp_path, processes, learning):
    (command, seconds), moments, versions = learning, random.Random(0), set()
    for _ in range(50):
        restart(tmp_path)
        processes(command, signal=signal.SIGKILL, after_seconds=moments.uniform(0, seconds))
        versions.add(version(tmp_path))
    assert "old" in versions
    assert processes(command)[0][0] == 0  # No lock is left held.
    assert version(tmp_path) == "new"
    assert not list(tmp_path.glob(".*.part"))


@pytest.mark.parametrize("sent", ["SIGKILL", "SIGINT"])
def test_a_signal_before_each_file_operation(sent, tmp_path, processes, learning):
    steps = {"signal": getattr(signal, sent), "folder": str(tmp_path)}
    outcomes = []
    for step in itertools.count():
        restart(tmp_path)
        ((status, said),) = processes(learning[0], at_step=step, **steps)
        outcomes.append(version(tmp_path))
        Model.revert(tmp_path / "m")  # It goes back by exactly one change.
        assert same_state(tmp_path / "m", tmp_path / {"old": "oldest", "new": "old"}[outcomes[-1]])
        if status == 0:
            break
        if sent == "SIGINT":
            assert (status, outcomes[-1]) == (130, "old")
            assert said == f"Interrupted. {tmp_path / 'm'} is as it was.\n"
    assert outcomes.count("old") > 3
    assert outcomes[-1] == "new"


def test_four_commands_at_once_lose_no_lesson(tmp_path, processes):
    lessons = [arrays(tmp_path / f"{label}.npz", {label: 300}) for label in "abcd"]
    results = processes(*(["learn", tmp_path / "m", one, "--width", 512] for one in lessons))
    assert [status for status, _ in results] == [0] * 4
    assert Model.load(tmp_path / "m").info()["classes"] == dict.fromkeys("abcd", 300)


HEADS = ["mlp+bn", "res", "hcn+ebm", "mhc:0.1+lwn"]
METHODS = ["naive", "ewc", "er", "gem"]


@pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")
@pytest.mark.parametrize(
    ("head", "method"), [("exact", "naive"), ("ncm", "naive"), *itertools.product(HEADS, METHODS)]
)
def test_three_processes_give_the_state_of_one(head, method, tmp_path, processes):
    settings = {"head": head, "method": method, "width": 32, "hidden": 20, "epochs": 1}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    model = Model(**settings)
    for number, counts in enumerate([dict.fromkeys("abc", 7), {"d": 11}, dict.fromkeys("aefg", 3)]):
        model.learn(lesson := arrays(tmp_path / f"{number}.npz", counts, number))
        ((status, said),) = processes(["learn", tmp_path / "three", lesson, *flags])
        assert status == 0, said
    model.save(tmp_path / "one")
    assert same_state(tmp_path / "one", tmp_path / "three")
