"""What one taught model costs in use, and whether its bundle gives its answers.

export OMP_NUM_THREADS=1
perdure learn MODEL banking77/train.csv
python benchmarks/answering_model.py warm MODEL banking77/test.csv
python benchmarks/answering_model.py memory MODEL banking77/test.csv
python benchmarks/answering_model.py agreement MODEL banking77/test.csv  # or pictures
"""

import argparse
import os
import random
import tempfile
from pathlib import Path

import numpy as np
from answering_contenders import ENCODER, milliseconds, read, size_of

import perdure_runtime
from perdure import Model
from perdure.encoders.loading import load_text_encoder


def shuffled(path):
    rows = read(path)
    random.Random(0).shuffle(rows)
    return rows


def warm(arguments):
    from sentence_transformers import SentenceTransformer

    model, rows = Model.load(arguments.model), shuffled(arguments.data)
    sides = {
        "bare encoder, PyTorch": SentenceTransformer(ENCODER, device="cpu").encode,
        "bare encoder, ONNX copy": load_text_encoder().read,
        "Model.predict": model.predict,
    }
    times = {name: [] for name in sides}
    for start in range(0, 200, 20):  # In turns, so that a slow spell meets every side.
        for name, run in sides.items():
            times[name] += [milliseconds(run, [text]) for text, _ in rows[start : start + 20]]
    bare = [np.median(times[name]) for name in list(sides)[:2]]

    def correct(text, label):
        model.learn([text], [label])
        model.predict([text])

    corrections = [milliseconds(correct, *row) for row in rows[: arguments.corrections]]
    figures = {name: np.median(taken) for name, taken in times.items()}
    for summary in (np.median, np.mean, np.max):
        figures[f"learn and predict, {summary.__name__}"] = summary(corrections)
    figures["learn and predict, first"] = corrections[0]
    print(f"{'':28} {'ms':>8} {'× PyTorch':>10} {'× ONNX':>8}")
    for name, taken in figures.items():
        print(f"{name:28} {taken:8.1f} {taken / bare[0]:10.2f} {taken / bare[1]:8.2f}")


def memory(arguments):
    model, rows = Model.load(arguments.model), shuffled(arguments.data)
    for step, (text, label) in enumerate(rows[: arguments.corrections], 1):
        model.learn([text], [label])
        for number in range(10 * step, 10 * step + 10):
            model.predict([f"{rows[number % len(rows)][0]} {number}"])  # No text comes twice.
        if step % 100 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
            print(f"{step:5} corrections, {10 * step:6} predictions: {resident:.0f} MB", flush=True)


def agreement(arguments):
    model, data = Model.load(arguments.model), arguments.data
    inputs = sorted(data.glob("*/*")) if data.is_dir() else [text for text, _ in read(data)]
    with tempfile.TemporaryDirectory() as scratch:
        model.export(folder := Path(scratch, "bundle"), bundle=True)
        print(f"The bundle has {size_of(folder) / 1e6:.0f} MB.")
        found = perdure_runtime.load(folder).predict_proba(inputs)
    expected = model.predict_proba(inputs)
    same = np.sum(found.argmax(1) == expected.argmax(1))
    print(f"{same} of {len(inputs)} answers agree.")
    print(f"Probabilities differ by at most {np.abs(found - expected).max():.1e}.")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (warm, memory, agreement)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--corrections", type=int, default=1_000)
    given = parser.parse_args()
    jobs[given.job](given)
