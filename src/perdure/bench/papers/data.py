"""The papers' data sets and backbones, or what a user puts in their place."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from perdure.backbones import published
from perdure.bench import extractor
from perdure.bench.data.dataset import Dataset
from perdure.bench.loading import NAMES, load_dataset
from perdure.errors import PerdureError, unknown
from perdure.progress import Progress

# Paper 2 names only the networks. These are torchvision's classic weights, at the pictures' size.
BACKBONES: dict[str, tuple[str, int | None]] = {
    "cifar100": ("timm/resnet18.tv_in1k", 32),
    "cub200": ("timm/resnext50_32x4d.tv_in1k", None),
}
SUBSTITUTABLE = (
    "mnist",
    "fashion-mnist",
    "kmnist",
    *BACKBONES,
    *(f"{n}-features" for n in BACKBONES),
)
QUICK_PRETRAINING_ROWS = 500

Noted = tuple[Dataset, list[str]]
"""A data set, and each way in which it is not the papers' own."""


@dataclass
class PaperData:
    """Loads each data set once, under the name that presets give it.

    Attributes:
        given: for any of `SUBSTITUTABLE`, the path or the known name to use instead.
        encoders: for `cifar100` or `cub200`, the encoder to use instead of paper 2's.
        folder: where the extractor's checkpoints are kept.
        quick: whether the embedded digits stand in for all that is not given.
    """

    given: Mapping[str, str | Path]
    encoders: Mapping[str, str]
    pretrain_epochs: int
    folder: Path
    quick: bool
    device: str
    progress: Progress
    _loaded: dict[tuple[object, ...], Noted | PerdureError] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, source in self.given.items():
            if name not in SUBSTITUTABLE:
                raise unknown("data set", name, SUBSTITUTABLE)
            if source not in NAMES and not Path(source).expanduser().exists():
                load_dataset(
                    source
                )  # Its refusal lists the choices, and comes before any training.
        for name in self.encoders:
            if name not in BACKBONES:
                raise unknown("data set with an encoder", name, BACKBONES)
        if self.pretrain_epochs < 1:
            raise PerdureError(f"pretrain_epochs must be at least 1, not {self.pretrain_epochs}.")

    def load(self, name: str, backbone: str | None = None, size: int | None = None) -> Noted:
        """A failure is remembered too, so that a download times out once and not per preset."""
        if (key := (name, backbone, size)) not in self._loaded:
            try:
                self._loaded[key] = (
                    self._as_it_is(name, backbone, size) if backbone else self._build(name)
                )
            except PerdureError as error:
                self._loaded[key] = error
        if isinstance(outcome := self._loaded[key], PerdureError):
            raise outcome
        return outcome

    def _build(self, name: str) -> Noted:
        if name.endswith("-extracted"):
            return self._extracted(name.removesuffix("-extracted"))
        if name.endswith("-features"):
            return self._features(name.removesuffix("-features"))
        return self._as_it_is(name)

    def _as_it_is(self, name: str, backbone: str | None = None, size: int | None = None) -> Noted:
        if name in self.given or not self.quick:
            source = self.given.get(name, name)
            publisher = published(backbone, size) if backbone else None
            dataset = load_dataset(
                source, None, None, self.device, self.progress, publisher=publisher
            )
            if source == name:
                return dataset, []
            return dataset, [f"For {name}, the data is {_described(dataset, source)}."]
        if name in ("fashion-mnist", "kmnist"):  # These follow MNIST, and need its width.
            first = self.load("mnist")[0]
            x_train, x_test = first.x_train[:, ::-1].copy(), first.x_test[:, ::-1].copy()
            turned = replace(
                first, name=f"{first.name} upside down", x_train=x_train, x_test=x_test
            )
            return turned, [f"For {name}, the data is {turned.name}."]
        return load_dataset("digits"), [f"For {name}, the data is the embedded digits."]

    def _features(self, name: str) -> Noted:
        usual, size = BACKBONES[name]
        source = self.given.get(f"{name}-features", self.given.get(name))
        if source is None and self.quick:
            return self.load(name)
        if source is not None and str(source).lower().endswith(".npz"):
            dataset = load_dataset(source, progress=self.progress)
            if dataset.image_shape is None:
                features = f"{_described(dataset, source)}, {dataset.n_features:,} wide"
                return dataset, [f"For {name} through {usual}, the features are {features}."]
        encoder = self.encoders.get(name, usual)
        dataset = load_dataset(source or name, encoder, size, self.device, self.progress)
        notes = [] if encoder == usual else [f"For {usual}, the encoder is {encoder}."]
        if source is not None:
            notes.append(f"For {name}, the data is {_described(dataset, source)}.")
        return dataset, notes

    def _extracted(self, name: str) -> Noted:
        """Paper 1's features: the later half of the classes, through a network of the earlier."""
        whole, notes = self._as_it_is(name)
        half = whole.n_classes // 2
        train, test = whole.y_train >= half, whole.y_test >= half
        x_train, x_test = whole.x_train[train], whole.x_test[test]
        if shape := whole.image_shape:
            network = self._pretrained(whole, shape, np.flatnonzero(~train))
            x_train, x_test = (
                extractor.extract(network, _rgb(x, shape)) for x in (x_train, x_test)
            )
            if self.pretrain_epochs != extractor.PAPER_EPOCHS:
                epochs = f"{self.pretrain_epochs} of the paper's {extractor.PAPER_EPOCHS} epochs"
                notes.append(f"The extractor was pre-trained for {epochs}.")
        else:
            notes.append("Those are features already, so no extractor was pre-trained.")
        y_train, y_test = whole.y_train[train] - half, whole.y_test[test] - half
        return Dataset(f"{whole.name}, extracted", x_train, y_train, x_test, y_test), notes

    def _pretrained(
        self, whole: Dataset, shape: tuple[int, ...], rows: np.ndarray
    ) -> extractor.Extractor:
        if self.quick:
            rows = rows[:: -(-len(rows) // QUICK_PRETRAINING_ROWS)]
        epochs = self.pretrain_epochs
        # The schedule depends on the number of epochs, so a longer run cannot resume a shorter one.
        name = f"extractor-{whole.fingerprint}-{len(rows)}-{epochs}.safetensors"
        return extractor.pretrain(
            _rgb(whole.x_train[rows], shape),
            whole.y_train[rows],
            self.folder / name,
            epochs,
            self.device,
            lambda done: self.progress("Pre-training the extractor", done, epochs),
        )


def _described(dataset: Dataset, source: str | Path) -> str:
    local = "" if source in NAMES else "the local "
    return (
        f"{local}{dataset.name} ({dataset.n_classes} classes, {len(dataset.y_train):,} to train on)"
    )


def _rgb(x: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    pictures: np.ndarray = np.rint(x * 255).astype(np.uint8).reshape(len(x), *image_shape[:2], -1)
    return pictures[..., :3] if pictures.shape[-1] >= 3 else pictures[..., :1].repeat(3, -1)
