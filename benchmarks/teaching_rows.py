"""How the time and the memory of `learn` and `predict` grow with the rows of a CSV file.

    OMP_NUM_THREADS=1 python benchmarks/teaching_rows.py [--columns 8]

Each command is a process of its own with default settings. It needs `os.wait4`, so Linux or macOS.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS = (100_000, 1_000_000)
CLASSES = 10


def write_table(path: Path, rows: int, columns: int) -> None:
    """Row by row, since a child's peak memory starts from that of this process."""
    draw = random.Random(0)
    centres = [[draw.gauss(10, 2) for _ in range(columns)] for _ in range(CLASSES)]
    with path.open("w") as file:
        print(*(f"x{column}" for column in range(columns)), "label", sep=",", file=file)
        for _ in range(rows):
            label = draw.randrange(CLASSES)
            cells = ",".join(f"{draw.gauss(mean, 1):.4f}" for mean in centres[label])
            file.write(f"{cells},c{label}\n")


def cost(*arguments: object) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    command = [sys.executable, "-m", "perdure", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"perdure {arguments[0]} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, default=8)
    columns = parser.parse_args().columns
    with tempfile.TemporaryDirectory() as scratch:
        tables = [Path(scratch, f"{rows}.csv") for rows in ROWS]
        for table, rows in zip(tables, ROWS, strict=True):
            write_table(table, rows, columns)
        for command in ("learn", "predict"):
            small, large = (cost(command, table.with_suffix(".perdure"), table) for table in tables)
            print(
                f"{command}: {small[0]:.1f} to {large[0]:.1f} s ({large[0] / small[0]:.1f} times); "
                f"{small[1]:.0f} to {large[1]:.0f} MB ({large[1] / small[1]:.2f} times)",
                flush=True,
            )


if __name__ == "__main__":
    main()
