"""Real processes are killed while lessons arrive, and stopped cleanly."""

import itertools
import multiprocessing
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from perdure.model import Model
from perdure.service import app, live, serve
from perdure.store import journal
from service.serving import blobs, client_of, eventually, post

KILLS, CLIENTS = 50, 3
PRELOADED = ["perdure.service", "scipy.linalg", "httpx", "pytest", "PIL.Image", "h11"]


def serve_folding_often(path, pipe):
    """So that many kills fall into a fold."""
    live.FOLD_AT_CHANGES, app.WATCH_SECONDS = 4, 0.002
    serve(path, port=0, on_ready=pipe.send)


def row_of(number):
    return np.random.default_rng(number).normal(size=(1, 6))


def test_fifty_kills_lose_no_acknowledged_lesson_and_count_none_twice(numbers):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(PRELOADED)
    expected, chance, counter = Model.load(numbers), random.Random(0), itertools.count()
    acknowledged, unanswered = [], []

    def teach(port, may_go_on):
        with client_of(port) as client:
            while True:
                try:
                    number = unanswered.pop()
                except IndexError:
                    if not may_go_on:
                        return None
                    number = next(counter)
                try:
                    body = {"inputs": row_of(number).tolist(), "labels": [str(number % 10)]}
                    post(client, "/learn", f"lesson {number}", **body)
                except httpx.TransportError:
                    return unanswered.append(number)
                acknowledged.append(number)

    for is_last in [False] * KILLS + [True]:
        ours, theirs = processes.Pipe()
        process = processes.Process(target=serve_folding_often, args=(numbers, theirs))
        process.start()
        theirs.close()
        port, before = int(ours.recv().rpartition(":")[2]), len(acknowledged)
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(teach, port, not is_last) for _ in range(CLIENTS)]
            try:
                if is_last:
                    [client.result() for client in clients]
                else:
                    eventually(lambda: len(acknowledged) > before)  # noqa: B023
                    time.sleep(chance.uniform(0, 0.04))
            finally:
                process.kill()
                process.join()
            [client.result() for client in clients]
        held = Model.load(numbers).info()["examples"] - 30
        assert len(acknowledged) <= held <= len(acknowledged) + len(unanswered)

    assert (held, unanswered) == (next(counter), [])
    expected.learn(np.vstack([row_of(n) for n in range(held)]), [n % 10 for n in range(held)])
    probes = blobs(20, seed=99)[0]
    assert np.allclose(Model.load(numbers).predict_proba(probes), expected.predict_proba(probes))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_beside_learn_and_folds_when_it_is_stopped(numbers, tmp_path, stop):
    perdure, (x, y) = [sys.executable, "-m", "perdure"], blobs(5, 2, "e")
    np.savez(tmp_path / "more.npz", x=x, y=y)
    command = [*perdure, "serve", numbers, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            address = process.stdout.readline().decode()
            assert address.startswith("http://127.0.0.1:")
            with client_of(int(address.rpartition(":")[2])) as client:
                post(client, "/learn", inputs=row_of(1).tolist(), labels=["d"])
                subprocess.run([*perdure, "learn", numbers, tmp_path / "more.npz"], check=True)
                outcome = post(client, "/learn", inputs=row_of(2).tolist(), labels=["d"])
        finally:
            process.send_signal(stop)
        assert b"Traceback" not in process.stderr.read()
    assert not journal.path_for(numbers).exists()
    assert outcome["examples"] == Model.load(numbers).info()["examples"] == 37


def test_the_demo_serves_the_digits_as_pictures(tmp_path):
    command = [sys.executable, "-m", "perdure", "demo", "--serve", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            with client_of(int(process.stdout.readline().rpartition(b":")[2])) as client:
                item = eventually(lambda: client.get("/pool/next").json().get("items"))[0]
                post(client, "/pool/label", items=[item["id"]], labels=["7"])
        finally:
            process.terminate()
    assert len(item["pixels"]) == 64
    assert Model.load(tmp_path / "perdure-demo" / "digits.perdure").classes == ["7"]
