"""Accuracy and calibration of the default learner, taught lesson by lesson through the commands.

    python benchmarks/teaching_accuracy.py --banking DIR --photographs DIR

`--banking` holds Banking77's train.csv and test.csv. `--photographs` holds train/ and test/, with
a folder for each class. Every lesson is a process of its own, with default settings.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any


def perdure(*arguments: object) -> str:
    command = [sys.executable, "-m", "perdure", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def taught_and_scored(title: str, lessons: list[Path], test: Path) -> dict[str, Any]:
    model = lessons[0].with_suffix(".perdure")
    for lesson in lessons:
        perdure("learn", model, lesson)
    result: dict[str, Any] = json.loads(perdure("evaluate", model, test, "--json", "--no-plot"))
    print(
        f"{title}: accuracy {result['accuracy']:.2%}, calibration error "
        f"{result['calibration_error']:.3f}, model file {model.stat().st_size / 1e6:.1f} MB",
        flush=True,
    )
    return result


def banking(data: Path, scratch: Path) -> None:
    with (data / "train.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    classes = sorted({label for _, label in rows})

    def seven_lessons(name: str, kept: list[list[str]]) -> list[Path]:
        paths = [scratch / f"{name}{number}.csv" for number in range(7)]
        for number, path in enumerate(paths):
            held = [row for row in kept if classes.index(row[1]) // 11 == number]
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([header, *held])
        return paths

    taught_and_scored("Banking77, seven lessons", seven_lessons("all", rows), data / "test.csv")

    small, cut = classes[4::5], []
    seen: Counter[str] = Counter()
    for row in rows:
        seen[row[1]] += 1
        if row[1] not in small or seen[row[1]] <= 5:
            cut.append(row)
    title = "Every fifth class cut to five examples"
    figures = taught_and_scored(title, seven_lessons("cut", cut), data / "test.csv")["classes"]
    print(f"  recall of those classes: {sum(figures[c]['recall'] for c in small) / len(small):.2%}")


def photographs(data: Path, scratch: Path) -> None:
    folders = sorted(folder for folder in (data / "train").iterdir() if folder.is_dir())
    lessons = [scratch / "first", scratch / "second"]
    for position, folder in enumerate(folders):
        shutil.copytree(folder, lessons[2 * position // len(folders)] / folder.name)
    taught_and_scored("Photographs, two lessons", lessons, data / "test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking", type=Path)
    parser.add_argument("--photographs", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.banking:
            banking(arguments.banking, Path(scratch))
        if arguments.photographs:
            photographs(arguments.photographs, Path(scratch))


if __name__ == "__main__":
    main()
