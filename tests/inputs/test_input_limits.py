"""Past a limit the refusal is clear, and below it memory does not follow the file's length."""

import re
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from inputs.samples import picture, read, write
from perdure.data import limits
from perdure.data.pictures import open_picture
from perdure.encoders.featuriser import open_source
from perdure.errors import PerdureError
from perdure_runtime.pictures import MAX_PIXELS


def test_the_docs_state_the_limits_that_hold():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "data.md").read_text(
        encoding="utf-8"
    )
    stated = re.findall(r"\| ([\d,]+) \|$", page.partition("## Limits")[2], re.MULTILINE)
    held = [value for name, value in vars(limits).items() if name.isupper()]
    assert stated == [f"{value:,}" for value in (*held, MAX_PIXELS)]


def test_too_many_features(tmp_path):
    width = limits.MAX_FEATURES + 1
    np.savez(tmp_path / "t.npz", x=np.zeros((1, width), "uint8"), y=[0])
    header = ",".join(f"f{at}" for at in range(width))
    write(tmp_path / "t.csv", f"{header},label\n{'0,' * width}x\n")
    for name in ("t.npz", "t.csv"):
        with pytest.raises(PerdureError, match="65,537 features per row, and the limit is 65,536"):
            read(tmp_path / name)


def test_too_many_classes(tmp_path):
    rows = limits.MAX_CLASSES + 1
    np.savez(tmp_path / "t.npz", x=np.zeros((rows, 1)), y=np.arange(rows))
    with pytest.raises(PerdureError, match="limit of 100,000 classes"):
        read(tmp_path / "t.npz")


@pytest.mark.parametrize(
    ("name", "form"),
    [("t.csv", "text,label\nhello,x\n%s,x\n"), ("t.jsonl", '{"text": "%s", "label": "x"}')],
)
def test_too_long_a_cell(tmp_path, name, form):
    with pytest.raises(PerdureError, match=r"Row \d .* limit of 1,000,000 characters"):
        read(write(tmp_path / name, form % ("a" * (limits.MAX_CELL_CHARACTERS + 5))))


def test_too_long_a_label(tmp_path):
    label = "a" * (limits.MAX_LABEL_CHARACTERS + 1)
    np.savez(tmp_path / "t.npz", x=[[1]], y=[label])
    for path in (tmp_path / "t.npz", write(tmp_path / "t.csv", f"a,label\n1,{label}\n")):
        with pytest.raises(PerdureError, match=r"limit (is|of) 1,000"):
            read(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_300, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = bytearray(picture(tmp_path / "p.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(PerdureError, match="limit of 150,000,000 pixels"):
        open_picture(write(tmp_path / "p.png", bytes(content)))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".npz"])
def test_memory_does_not_grow_with_the_rows(tmp_path, suffix):
    def peak(rows):
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 2)), columns=["a", "b"])
        path = tmp_path / f"{rows}{suffix}"
        if suffix == ".npz":  # A data frame's array is stored by column.
            np.savez(path, x=np.asfortranarray(frame), y=np.zeros(rows, int))
        elif suffix == ".csv":
            frame.assign(label="x").to_csv(path, index=False)
        else:
            frame.assign(label="x").to_json(path, orient="records", lines=True)
        tracemalloc.start()
        try:
            assert sum(map(len, open_source(path).rows())) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(25_000) < 1.3 * peak(6_500)


WITHOUT_EXTRAS = """
import sys
for name in "PIL timm transformers sentence_transformers huggingface_hub pandas pyarrow".split():
    sys.modules[name] = None
from perdure.bench.loading import load_dataset
from perdure.encoders.featuriser import open_source
for name in ("t.csv", "t.parquet", "t.xlsx", "t.npz"):
    print(next(open_source(name).rows()).block.tolist())
print(load_dataset("t.npz").x_train.tolist())
"""


def test_numbers_need_no_extra(tmp_path):
    frame = pd.DataFrame({"a": [1.5], "label": ["x"]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    parts = {
        name + part: [value]
        for name, value in (("x", [1.5]), ("y", 0))
        for part in ("", "_train", "_test")
    }
    np.savez(tmp_path / "t.npz", **parts)
    command = [sys.executable, "-c", WITHOUT_EXTRAS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[[1.5]]"] * 5, done.stderr
