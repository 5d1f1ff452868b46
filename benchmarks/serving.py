"""The service on loopback. Each figure is a ratio of two measurements in one run.

    python benchmarks/serving.py TAUGHT.csv OTHER.csv [requests|corrections|tenants]

Both files are labelled texts. The model learns the first, and is asked and taught the second's
rows. `tenants` needs Linux.
"""

import argparse
import csv
import http.client
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from perdure.model import Model

ROUNDS, SECONDS = 3, 2.0
LESSONS_PER_SECOND = 5
CORRECTIONS, TENANTS = 1_000, 20


@contextmanager
def service(*arguments: object) -> Iterator[tuple[int, int]]:
    """The port and the process id of `perdure serve`."""
    command = [sys.executable, "-m", "perdure", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2]), process.pid
        finally:
            process.terminate()


def client(port: int, route: str) -> Callable[..., object]:
    """Sends requests over one connection. A request that fails ends the benchmark."""
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def send(**body: object) -> object:
        connection.request("POST", route, json.dumps(body).encode())
        response = connection.getresponse()
        answer = json.load(response)
        assert response.status == 200, answer
        return answer

    return send


def milliseconds(work: Callable[[], object], seconds: float = SECONDS) -> list[float]:
    """How long each call took, when one follows the other for so many seconds."""
    taken, end = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < end:
        work()
        taken.append(1000 * (time.perf_counter() - started))
    return taken


def show(what: str, base: float, found: float) -> None:
    print(f"{what}: {base:.1f} and {found:.1f}, which is {found / base:.2f} times", flush=True)


def timed(work: Callable[..., object], *arguments: object, **keywords: object) -> float:
    started = time.perf_counter()
    work(*arguments, **keywords)
    return 1000 * (time.perf_counter() - started)


def measure_corrections(model: Model, port: int, rows: list[tuple[str, str]]) -> None:
    """One after the other, through the folds. Every other one changes a taught row's label."""
    learn, taken, encoding = client(port, "/learn"), [], []

    def encode(text: str) -> None:
        source = model.read([text], None, "ignored")
        source.featurise(next(source.rows()))

    learn(inputs=[rows[-1][0]], labels=[rows[-1][1]])
    for (text, label), (_, other) in itertools.pairwise(rows[: CORRECTIONS // 2 + 1]):
        encoding.append(timed(encode, text))
        taken += [timed(learn, inputs=[text], labels=[one]) for one in (other, label)]
    show(f"Median ms of {len(taken):,} corrections, and the worst", np.median(taken), max(taken))
    show("Median ms of the encoder, and of a correction", np.median(encoding), np.median(taken))


def measure_record(folder: Path) -> None:
    """A narrow table, so that a million rows are quick to teach, and the record's cost shows."""
    numbers = np.random.default_rng(0).integers(0, 1_000, (1_000_000, 2))
    paths = [folder / "small.perdure", folder / "large.perdure"]
    for path, count in zip(paths, (10_000, len(numbers)), strict=True):
        lines = (f"r{n},{a},{b},{a > b}\n" for n, (a, b) in enumerate(numbers[:count].tolist()))
        (table := folder / "table.csv").write_text("id,a,b,label\n" + "".join(lines))
        model = Model(width=32)
        model.learn(table, id="id")
        model.save(path)
    with service(paths[0]) as (small, _), service(paths[1]) as (large, _):
        clients, taken = [client(port, "/learn") for port in (small, large)], []
        for n, (a, b) in enumerate(numbers[:300].tolist()):
            body = {"inputs": [{"id": f"r{n}", "a": a, "b": b}], "labels": [str(a <= b)]}
            taken.append([timed(learn, **body) for learn in clients])
    show("Median ms of a correction at 10,000 rows, and at a million", *np.median(taken, 0))


def measure_tenants(path: Path, rows: list[tuple[str, str]]) -> None:
    """Peak memory while every model answers, and then while each learns in turn."""
    paths = [shutil.copy(path, path.with_stem(f"tenant{n}")) for n in range(TENANTS)]
    (text, label), peaks = rows[0], []
    for served in (paths[:1], paths):
        with service(*served) as (port, process):
            for route, more in (("predict", {}), ("learn", {"labels": [label]})):
                for one in served:
                    client(port, f"/models/{one.stem}/{route}")(inputs=[text], **more)
                status = Path(f"/proc/{process}/status").read_text()
                peaks.append(int(status.partition("VmHWM:")[2].split()[0]) / 1000)
    show(f"Peak MB of 1 model that answers, and of {TENANTS}", *peaks[::2])
    show(f"Peak MB of 1 model that also learns, and of {TENANTS}", *peaks[1::2])


def measure_requests(model: Model, port: int, rows: list[tuple[str, str]]) -> None:
    """The cases take turns, so that other load on the machine falls on all alike."""
    texts, lessons = itertools.cycle(text for text, _ in rows), reversed(rows)

    def asking() -> list[float]:
        predict = client(port, "/predict")
        return milliseconds(lambda: predict(inputs=[next(texts)]))

    def teach_until(done: threading.Event) -> None:
        learn, started = client(port, "/learn"), time.perf_counter()
        for count, (text, label) in enumerate(lessons, 1):
            before = time.perf_counter()
            learn(inputs=[text], labels=[label], force=True)
            taught.append(1000 * (time.perf_counter() - before))
            if done.wait(started + count / LESSONS_PER_SECOND - time.perf_counter()):
                return

    def in_process() -> object:
        return list(model.answers([next(texts)], novelty=True))

    in_process(), asking()
    inside, bare, alone, together, disturbed, taught = [], [], [], [], [], []
    with ThreadPoolExecutor(8) as threads:
        for _ in range(ROUNDS):
            inside += milliseconds(in_process)
            bare += milliseconds(lambda: model.predict([next(texts)]))
            alone += asking()
            together += itertools.chain(*threads.map(lambda _: asking(), range(8)))
            teacher = threads.submit(teach_until, done := threading.Event())
            disturbed += asking() + asking()
            done.set()
            teacher.result()

    total = ROUNDS * SECONDS
    show("Median ms of answers with novelty, and over HTTP", np.median(inside), np.median(alone))
    show("Median ms of predict, and over HTTP", np.median(bare), np.median(alone))
    show("Texts a second with 1 client, and with 8", len(alone) / total, len(together) / total)
    quiet, busy = np.percentile(alone, 95), np.percentile(disturbed, 95)
    show("95th percentile in ms without lessons, and with them", quiet, busy)
    print(
        f"{len(taught) / (2 * total):.1f} lessons a second took {np.median(taught):.0f} ms at the "
        f"median. The slowest answer among them took {max(disturbed):.0f} ms, and none failed."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("taught", type=Path)
    parser.add_argument("other", type=Path)
    kinds = ["requests", "corrections", "tenants"]
    parser.add_argument("kind", nargs="?", choices=kinds, default="requests")
    arguments = parser.parse_args()
    model = Model()
    model.learn(arguments.taught)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.perdure"))
        with arguments.other.open(newline="", encoding="utf-8") as file:
            text, label = model.description.text, model.description.label
            rows = [(row[text], row[label]) for row in csv.DictReader(file)]
        random.Random(0).shuffle(rows)
        if arguments.kind == "tenants":
            return measure_tenants(path, rows)
        with service(path) as (port, _):
            if arguments.kind == "requests":
                return measure_requests(model, port, rows)
            measure_corrections(model, port, rows)
        return measure_record(Path(folder))


if __name__ == "__main__":
    main()
