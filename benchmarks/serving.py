"""The service on loopback: latency, throughput, latency during lessons, and the page's key press.

    python benchmarks/serving.py TAUGHT.csv OTHER.csv [--page]

Both files are labelled texts. The model learns the first, and is asked and taught the second's
rows. With `--page`, the second is the pool, which is labelled in Chromium.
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
KEY_PRESSES = 100
TIME_A_KEY_PRESS = """() => {
    const stage = document.querySelector(".stage");
    window.taken = new Promise((resolve) => addEventListener("keydown", (event) => {
        new MutationObserver((_, observer) => {
            observer.disconnect();
            requestAnimationFrame(() => resolve(performance.now() - event.timeStamp));
        }).observe(stage, {childList: true});
    }, {once: true, capture: true}));
}"""


@contextmanager
def service(*arguments: object) -> Iterator[int]:
    """The port of `perdure serve`, in a process of its own."""
    command = [sys.executable, "-m", "perdure", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2])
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

    def show(what: str, base: float, found: float) -> None:
        print(f"{what}: {base:.1f} and {found:.1f}, which is {found / base:.2f} times")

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


def measure_page(port: int) -> None:
    """From Enter to the frame that shows the next item, pressing as soon as each appears."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, taken = browser.new_page(), []
        page.goto(f"http://127.0.0.1:{port}")
        for _ in range(KEY_PRESSES):
            page.wait_for_selector('.label[aria-busy="false"]', timeout=0)
            page.evaluate(TIME_A_KEY_PRESS)
            page.keyboard.press("Enter")
            taken.append(page.evaluate("window.taken"))
        print(
            f"Key press to next item: {np.median(taken):.0f} ms at the median, and "
            f"{np.percentile(taken, 95):.0f} at the 95th percentile",
            f"({page.inner_text('.progress small')} items; {page.inner_text('#totals')}).",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("taught", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--page", action="store_true")
    arguments = parser.parse_args()
    model = Model()
    model.learn(arguments.taught)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.perdure"))
        if arguments.page:
            with service(path, "--pool", arguments.other) as port:
                return measure_page(port)
        with arguments.other.open(newline="", encoding="utf-8") as file:
            text, label = model.description.text, model.description.label
            rows = [(row[text], row[label]) for row in csv.DictReader(file)]
        random.Random(0).shuffle(rows)
        with service(path) as port:
            return measure_requests(model, port, rows)


if __name__ == "__main__":
    main()
