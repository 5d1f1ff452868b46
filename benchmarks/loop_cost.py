"""How the time and the memory of the loop's commands grow with the rows and with the classes.

    OMP_NUM_THREADS=1 python benchmarks/loop_cost.py [--only rows|classes]

Each command is a process of its own, on synthetic features. It needs Linux or macOS.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

from teaching_rows import cost


def _write(path: Path, rows: int, classes: int, features: int, seed: int) -> None:
    import numpy as np

    centres = np.random.default_rng(0).normal(size=(classes, features)).astype("f4")
    y = np.arange(rows) % classes
    noise = np.random.default_rng(seed).standard_normal((rows, features), "f4")
    np.savez(path, x=centres[y] + 0.8 * noise, y=y)


def written(path: Path, *shape: int) -> Path:
    """In another process, since a child's peak memory starts from that of this one."""
    writer = multiprocessing.Process(target=_write, args=(path, *shape))
    writer.start()
    writer.join()
    return path


def show(title: str, small: tuple[float, float], large: tuple[float, float]) -> None:
    print(
        f"{title}: {small[0]:.1f} to {large[0]:.1f} s ({large[0] / small[0]:.1f} times); "
        f"{small[1]:.0f} to {large[1]:.0f} MB ({large[1] / small[1]:.2f} times)",
        flush=True,
    )


def rows(scratch: Path) -> None:
    """`audit` sets its own width by the features, so it gets few to keep this quick."""
    model = scratch / "rows.perdure"
    cost("learn", model, written(scratch / "lesson.npz", 2_000, 20, 64, 1), "--width", 256)
    for features, commands in ((64, [["suggest"], ["suggest", "--new"]]), (4, [["audit"]])):
        pools = [written(scratch / f"{n}.npz", n, 20, features, 2) for n in (100_000, 1_000_000)]
        for command in commands:
            words = [*command, *[model] * (command != ["audit"])]
            title = f"{' '.join(command)}, 100,000 to 1,000,000 rows"
            show(title, *(cost(*words, pool) for pool in pools))


def classes(scratch: Path) -> None:
    """Three rows to a class are taught, and 2,048 fresh ones answered."""
    figures = []
    for count in (20_000, 100_000):
        model = scratch / f"{count}.perdure"
        first = written(scratch / "first.npz", 3 * count, count, 64, 1)
        fresh = written(scratch / "fresh.npz", 2_048, count, 64, 2)
        figures.append(
            [
                cost("learn", model, first, "--width", 256),
                cost("predict", model, fresh, "--novelty"),
                cost("evaluate", model, fresh, "--json", "--no-plot"),
            ]
        )
    for title, *pair in zip(("learn", "predict", "evaluate"), *figures, strict=True):
        show(f"{title}, 20,000 to 100,000 classes", *pair)


def main() -> None:
    parts = {"rows": rows, "classes": classes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().only:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
