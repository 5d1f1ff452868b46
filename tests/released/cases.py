"""What is pinned of commit 1098625. Run as a script with that commit's package, it makes the pins.

PYTHONPATH=RELEASE/src:RELEASE/tests python tests/released/cases.py
"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np

import perdure

HERE = Path(__file__).parent
DATA = HERE / "data"

SMALL = {"data": "digits", "seeds": 2, "hidden": 24, "lr": 0.05}
RUNS = {
    "permuted": {
        "scenario": "permuted",
        "tasks": 3,
        "examples": 150,
        "heads": ["mlp", "mhc:0.7+lwn"],
        "methods": ["naive", "ewc", "er", "gem:memory=20", "hat", "joint"],
    },
    "heads": {
        "scenario": "rotated",
        "tasks": 2,
        "examples": 150,
        "heads": ["res", "hcn", "mlp+bn", "mlp+ebm", "exact", "ncm"],
        "evaluate": "all",
    },
    "task": {
        "scenario": "split",
        "examples": 100,
        "heads": "hcn+lwn",
        "methods": ["naive", "er:memory=30,policy=reservoir", "ewc:fisher=per-example"],
    },
    "domain": {"scenario": "split", "protocol": "domain", "examples": 100, "heads": "mlp"},
    **{
        f"class, masking {masking}": {
            "scenario": "split",
            "protocol": "class",
            "masking": masking,
            "examples": 100,
            "heads": ["mlp", "ncm"],
            "methods": ["naive", "er:average=pooled"],
        }
        for masking in (True, False)
    },
}

TEXTS = {
    "card": ["where is my card", "my card is lost", "lost the card"],
    "money": ["transfer my money", "money transfer", "the money"],
    "cafe": ["where is the cafe", "cafe", "my cafe"],
}
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
MODELS = {
    "table": ("table", {"width": 24}),
    "ncm": ("table", {"head": "ncm"}),
    "text": ("text", {"width": 24}),
    "pictures": ("pictures", {"width": 24}),
    **{
        f"network-{method}": ("table", {"head": "hcn+lwn", "method": method, "hidden": 12})
        for method in ("naive", "ewc", "er", "gem")
    },
}


def lesson(kind, number):
    """The data and the labels of lesson 0, 1 or 2. The pinned models have had 0 and 1."""
    if kind == "text":
        label = list(TEXTS)[number]
        return TEXTS[label], [label] * 3
    if kind == "pictures":
        label = list(COLOURS)[number]
        return [DATA / f"{label}-{n}.png" for n in range(3)], [label] * 3
    return DATA / f"table-{number}.csv", None


def figures(name, folder):
    """Each setting's key and accuracy matrices."""
    with warnings.catch_warnings(action="ignore"):
        results = perdure.run(perdure.Experiment(**SMALL | RUNS[name]), folder, jobs=1)
    keys = sorted({path.name.partition("-")[0] for path in Path(folder, "runs").iterdir()})
    accuracy = [np.nan_to_num(one.accuracy, nan=-1).round(3).tolist() for one in results]
    return {"keys": keys, "accuracy": accuracy}


def _make_data():
    from inputs import tiny_encoders
    from PIL import Image

    random = np.random.default_rng(0)
    for number, label in enumerate(["ant", "bee", "cow"]):
        rows = [10, 200, 3] + np.eye(3)[number] * [4, 80, 2] + random.normal(0, 0.2, (12, 3))
        lines = [",".join(f"{value:.3f}" for value in row) + f",{label}\n" for row in rows]
        (DATA / f"table-{number}.csv").write_text("legs,grams,age,label\n" + "".join(lines))
    for label, colour in COLOURS.items():
        for n in range(3):
            pixels = np.clip(colour + random.normal(0, 20, (10, 16, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(DATA / f"{label}-{n}.png")
    tiny_encoders.text_folder(DATA / "text-encoder")
    tiny_encoders.transformers_folder(DATA / "pictures-encoder")


def _make_model(name, kind, settings):
    model, reading = perdure.Model(**settings), {}
    if kind != "table":  # The file names its encoder's folder, so that must be a neutral one.
        folder = Path(tempfile.gettempdir(), "encoders", kind)
        reading["encoder"] = str(
            shutil.copytree(DATA / f"{kind}-encoder", folder, dirs_exist_ok=True)
        )
    for number in (0, 1):
        model.learn(*lesson(kind, number), **reading)
    with tempfile.TemporaryDirectory() as scratch:
        model.save(Path(scratch, "model"))
        shutil.copy(Path(scratch, "model"), HERE / "models" / f"{name}.perdure")
    return [model.predict_proba(lesson(kind, number)[0]).tolist() for number in range(3)]


if __name__ == "__main__":
    (HERE / "models").mkdir(exist_ok=True)
    _make_data()
    found = {name: _make_model(name, *MODELS[name]) for name in MODELS}
    (HERE / "probabilities.json").write_text(json.dumps(found) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: figures(name, Path(scratch, name)) for name in RUNS}
    (HERE / "figures.json").write_text(json.dumps(found) + "\n")
