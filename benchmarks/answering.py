"""perdure against adaptive-classifier, and against logistic regression on stored embeddings.

    python -m venv peer && peer/bin/pip install adaptive-classifier==0.3.1
    python benchmarks/answering.py BANKING77 WORK --peer peer/bin/python

BANKING77 holds train.csv and test.csv. All get the same encoder, lessons and single thread, each in
a process of its own. WORK keeps what they were taught, so a second run only repeats the timing.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from answering_contenders import CONTENDERS

ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON")}
COLUMNS = {
    "accuracy": "accuracy %",
    "answer": "answer ms",
    "in file": "in a file ms",
    "correction": "correction ms",
    "memory": "peak MB",
    "file": "file MB",
}
INT8 = "perdure-runtime, int8"
RATIOS = [
    ("answer", "adaptive-classifier, ONNX", "on one text as adaptive-classifier through ONNX"),
    ("in file", "logistic regression", "on a file as sentence-transformers encodes it"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--peer", help="the Python of an environment with adaptive-classifier")
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    parser.add_argument("--untimed", action="store_true", help="stop once all are taught")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    names = [n for n in arguments.only or CONTENDERS if arguments.peer or "adaptive" not in n]

    def run(name, step):
        python = arguments.peer if "adaptive" in name else sys.executable
        script = Path(__file__).with_name("answering_contenders.py")
        command = [python, script, name, step, arguments.data, arguments.work]
        return subprocess.check_output(command, env=os.environ | ONE_THREAD).splitlines()[-1]

    for name in names:
        if not (kept := arguments.work / f"{name}.json").exists():
            kept.write_bytes(run(name, "teach"))
    if arguments.untimed:
        return
    print(f"{'':26}", *(f"{title:>14}" for title in COLUMNS.values()))
    found = {}
    for name in names:
        figures = found[name] = json.loads((arguments.work / f"{name}.json").read_bytes())
        figures |= json.loads(run(name, "time"))
        print(f"{name:26}", *(f"{figures[key]:14.1f}" for key in COLUMNS), flush=True)
    for key, name, words in RATIOS:
        if found.keys() >= {name, INT8}:
            print(f"int8 is {found[name][key] / found[INT8][key]:.2f} times as fast {words}.")


if __name__ == "__main__":
    main()
