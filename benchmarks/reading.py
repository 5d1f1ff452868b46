"""Processor time and memory for reading each format, at some rows and at ten times as many.

python benchmarks/reading.py [ROWS]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path


def write_all(folder: Path, count: int) -> dict[str, Path]:
    import io

    import numpy as np
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image
    from sklearn.datasets import dump_svmlight_file

    draw = np.random.default_rng(0)
    x, y = draw.normal(size=(count, 8)).round(4), draw.integers(0, 3, count)
    texts, names = [f"this is question number {at}" for at in range(count)], ["a", "b", "c"]
    frame = pd.DataFrame({"text": texts, "label": np.take(names, y)})
    paths = {
        "ClassLabel Parquet": folder / "classes.parquet",
        "Pictures in Parquet": folder / "pictures.parquet",
        "Label Studio JSON": folder / "tasks.json",
        "Intents in JSON": folder / "intents.json",
        "ARFF": folder / "t.arff",
        "LIBSVM": folder / "t.libsvm",
        "xlsx": folder / "t.xlsx",
        "Ten CSV files": folder / "part-*.csv",
        "Folders of texts": folder / "texts",
    }
    notes = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table({"text": texts, "label": y}, metadata={"huggingface": json.dumps(notes)})
    pq.write_table(table, paths["ClassLabel Parquet"])
    pictures = []
    for at in range(count // 10):
        Image.fromarray(draw.integers(0, 256, (32, 32, 3), np.uint8)).save(
            png := io.BytesIO(), "PNG"
        )
        pictures.append({"bytes": png.getvalue(), "path": f"{at}.png"})
        (paths["Folders of texts"] / names[y[at]]).mkdir(parents=True, exist_ok=True)
        (paths["Folders of texts"] / names[y[at]] / f"{at}.txt").write_text(texts[at])
    table = pa.table({"image": pictures, "label": y[: len(pictures)]})
    pq.write_table(table, paths["Pictures in Parquet"], row_group_size=100)
    tasks = [
        {"data": {"text": text}, "annotations": [{"result": [{"value": {"choices": [label]}}]}]}
        for text, label in zip(texts, frame["label"], strict=True)
    ]
    paths["Label Studio JSON"].write_text(json.dumps(tasks))
    intents = [{"tag": tag, "patterns": list(rows["text"])} for tag, rows in frame.groupby("label")]
    paths["Intents in JSON"].write_text(json.dumps({"intents": intents}))
    head = "".join(f"@attribute x{at} real\n" for at in range(8)) + "@attribute class {a,b,c}\n"
    body = pd.DataFrame(x).assign(label=frame["label"]).to_csv(header=False, index=False)
    paths["ARFF"].write_text(f"@relation r\n{head}@data\n{body}")
    dump_svmlight_file(x, y, str(paths["LIBSVM"]))
    frame[: count // 10].to_excel(paths["xlsx"], index=False)
    for at in range(10):
        frame[at::10].to_csv(folder / f"part-{at}.csv", index=False)
    return paths


def read(path: str) -> None:
    from perdure.data.options import ReadOptions
    from perdure.data.rows import Request
    from perdure.data.sources import read_source

    warnings.simplefilter("ignore")
    for _ in range(2):  # The first reading pays for the imports.
        start = time.process_time()
        rows = sum(map(len, read_source(path, Request(ReadOptions(), None, "required")).rows()))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(rows, time.process_time() - start, megabytes)


def run(*arguments: object) -> str:
    """In a process of its own, since a child starts with its parent's peak of memory."""
    return subprocess.check_output([sys.executable, __file__, *map(str, arguments)], text=True)


def main(count: int) -> None:
    figures: dict[str, list[list[float]]] = {}
    for rows in (count, 10 * count):
        with tempfile.TemporaryDirectory() as folder:
            for name, path in json.loads(run("write", folder, rows)).items():
                figures.setdefault(name, []).append([*map(float, run("read", path).split())])
    print("| Format | Rows | Seconds | Times a tenth's | MB | Times a tenth's |")
    for name, (small, (rows, seconds, size)) in figures.items():
        time_taken = f"{seconds:.1f} | {seconds / small[1]:.1f}"
        print(f"| {name} | {rows:,.0f} | {time_taken} | {size:.0f} | {size / small[2]:.2f} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder, rows]:
            print(json.dumps(write_all(Path(folder), int(rows)), default=str))
        case ["read", path]:
            read(path)
        case given:
            main(int(given[0]) if given else 20_000)
