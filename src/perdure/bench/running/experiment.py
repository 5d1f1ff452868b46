"""What to run: a scenario, its data, and the product of heads, methods and learning rates."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from perdure.bench.data.dataset import Dataset, joined
from perdure.bench.loading import load_dataset
from perdure.bench.metrics import EVALUATIONS
from perdure.bench.running.jobs import Setting
from perdure.bench.running.keys import as_attributes, check_keys, read_keys
from perdure.bench.scenarios.scenario import Scenario
from perdure.errors import PerdureError, unknown
from perdure.learners.base import LearnerSettings
from perdure.learners.neural.modules import OwnModule
from perdure.learners.registry import learner_settings
from perdure.methods import METHODS, Method, beside, make_method
from perdure.progress import Progress, silent

LISTS = ("heads", "methods", "lr")
LEARNER_KEYS = (
    *("batch_size", "optimizer", "schedule", "optimizer_state", "backbone", "augment"),
    *("hidden", "depth", "gate_source", "init", "dropout"),
)
"""The attributes that go to each learner as they are."""
BLURRY_POINTS = 20

Data = str | Path | Dataset


@dataclass(frozen=True)
class Experiment(Scenario):
    """A sweep. It takes every attribute of `Scenario`, and these.

    Attributes:
        data: a known name, a path, or a `Dataset`. `domains` takes a list of them.
        encoder, image_size: the frozen image model that turns pictures into features.
        validation: test on this share of the training rows instead of on the test rows.
        heads: names, `LearnerSettings`, modules of your own, or functions of
            (in_features, n_classes) that build them.
        methods: names or `Method`s. The closed-form heads take none.
        lr: the learning rates, for every method that has none of its own.
        optimizer: `sgd`, `adam`, `adamw` or `adagrad`, with any settings, as in `sgd:momentum=0.9`.
        schedule: `constant`, or `cosine` over each task.
        optimizer_state: `keep` it between tasks, or `reset` it.
        backbone: a network that is trained under the head: `convnet`, `reduced-resnet18`, or a
            timm model.
        augment: whether new and replayed pictures are shifted and mirrored at random.
        seeds, first_seed: how many seeds, and where they start.
        hidden, depth, gate_source, lwn, init, dropout: as in `HeadSpec`. By default `+lwn` also
            normalises the head's input unless it is pixels, as in the papers.
        evaluate: `final`, `needed`, `seen` or `all` cells of the accuracy matrix. The default is
            `seen` for `domains` and under the class mask `seen`, and otherwise `needed`.
        baseline: the head or the method that the others are paired with. The default is the first.
    """

    _: KW_ONLY
    data: Data | Sequence[Data]
    encoder: str | None = None
    image_size: int | None = None
    validation: float | None = None
    heads: Sequence[str | OwnModule | LearnerSettings] = ("mlp", "hcn", "mhc:0.7+lwn")
    methods: Sequence[str | Method] = ("naive",)
    lr: Sequence[float] = (0.01,)
    batch_size: int = 10
    optimizer: str = "sgd"
    schedule: str = "constant"
    optimizer_state: str = "keep"
    backbone: str | None = None
    augment: bool = False
    seeds: int = 10
    first_seed: int = 0
    hidden: int = 100
    depth: int = 2
    gate_source: str = "input"
    lwn: str | None = None
    init: str = "glorot"
    dropout: float = 0.0
    evaluate: str | None = None
    baseline: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in LISTS:
            if not (listed := as_list(getattr(self, name))):
                raise PerdureError(f"{name} is empty. Give at least one, or leave it out.")
            object.__setattr__(self, name, listed)
        if (count := len(as_list(self.data))) != 1 and (not count or self.scenario != "domains"):
            raise PerdureError(f"{self.scenario} cannot take {count} data sets. See domains.")
        for name, least in (("batch_size", 1), ("seeds", 1), ("first_seed", 0)):
            if getattr(self, name) < least:
                raise PerdureError(f"{name} must be at least {least}, not {getattr(self, name)}.")
        if not all(0 < rate < math.inf for rate in self.lr):
            raise PerdureError(f"Every learning rate must be above zero, not {list(self.lr)}.")
        if self.evaluate not in (*EVALUATIONS, None):
            raise unknown("evaluation", self.evaluate, EVALUATIONS)
        if self.augment and self.scenario == "permuted":
            raise PerdureError("A permuted picture cannot be shifted or mirrored. Do not augment.")
        learners = self.learners()
        if self.baseline is not None:
            object.__setattr__(self, "baseline", self._as_tables_spell(self.baseline, learners))

    def _as_tables_spell(self, baseline: str, learners: Sequence[LearnerSettings]) -> str:
        described = [one.description() for one in learners]
        methods = [one["method"] for one in described if one["method"]]
        names = [one["head"] for one in described] + [one.partition(":")[0] for one in methods]
        spellings = [baseline, baseline.strip().lower()]
        for spell in (lambda: self._learner(baseline), lambda: make_method(baseline)):
            with suppress(PerdureError):
                spellings.append(str(spell()))
        for spelling in spellings:
            if spelling in names + methods:
                return spelling
        raise unknown("baseline", baseline, dict.fromkeys(names + methods))

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "Experiment":
        """Build one from the plain values of a TOML table, checking their names and types."""
        settings = as_attributes(keys)
        check_keys(cls, settings)
        for name in ("scenario", "data"):
            if name not in settings:
                raise PerdureError(f"The experiment needs its {name}: give --{name} or the key.")
        return cls(**settings)

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> "Experiment":
        """Read a file whose keys are the attributes. Its data and own methods lie beside it."""
        return cls.from_keys_of(Path(path), read_keys(Path(path)) | overrides)

    @classmethod
    def from_keys_of(cls, path: Path, keys: Mapping[str, Any]) -> "Experiment":
        """`from_keys`, with a method such as `mine:MyMethod` taken from beside the file `path`."""
        with beside(path.parent):
            experiment = cls.from_keys(keys)
            pairs = [(given, make_method(given)) for given in experiment.methods]
        # A user's own method is kept as an object, since its name holds only beside the file.
        methods = [given if type(made) in METHODS.values() else made for given, made in pairs]
        return replace(experiment, methods=methods)

    @property
    def seed_list(self) -> list[int]:
        return list(range(self.first_seed, self.first_seed + self.seeds))

    def dataset(self, device: str = "cpu", progress: Progress = silent) -> Dataset:
        """Load the data, and join several data sets into one with a domain for each."""
        how = (self.encoder, self.image_size, device, progress)
        sets = [d if isinstance(d, Dataset) else load_dataset(d, *how) for d in as_list(self.data)]
        return sets[0] if len(sets) == 1 else joined(sets)

    def evaluation(self, resolved: Scenario) -> str:
        """`evaluate`, or its default for the scenario."""
        wants_curve = resolved.masking == "seen" or self.scenario == "domains"
        return self.evaluate or ("seen" if wants_curve else "needed")

    def _learner(self, head: Any, usual_lwn: str = "hidden", **varied: Any) -> LearnerSettings:
        shared = {name: getattr(self, name) for name in LEARNER_KEYS}
        return learner_settings(head, lwn=self.lwn or usual_lwn, **shared, **varied)

    def learners(self, usual_lwn: str = "hidden") -> list[LearnerSettings]:
        """Each head under each method at each rate."""
        return [
            self._learner(head, usual_lwn, method=method, lr=float(rate))
            for method in map(make_method, self.methods)
            for head in self.heads
            for rate in self.lr
        ]

    def settings(self, dataset: Dataset) -> list[Setting]:
        """Every distinct setting, checked against the data."""
        if self.validation is not None:
            dataset = dataset.for_validation(self.validation)
        if self.pad:
            dataset = dataset.padded(self.pad)
        scenario = self._with_anytime_points(self.resolved(dataset), dataset)
        eval_rows = scenario.eval_every and scenario.eval_every * self.batch_size
        reads_pixels = dataset.image_shape and not self.backbone
        distinct: dict[str, Setting] = {}
        for learner in self.learners("hidden" if reads_pixels else "both"):
            setting = Setting(dataset, scenario, learner, eval_rows)
            if distinct.setdefault(setting.key, setting) is setting:
                setting.check()
        return list(distinct.values())

    def _with_anytime_points(self, scenario: Scenario, dataset: Dataset) -> Scenario:
        if scenario.has_boundaries and not scenario.eval_every:
            return scenario
        sizes = scenario.sizes(dataset, self.first_seed)
        rows = sizes[0] * (scenario.first_epochs or 1) + sum(sizes[1:]) * scenario.epochs
        batches = scenario.steps * len(sizes) if scenario.steps else rows // self.batch_size
        if scenario.eval_every and scenario.eval_every > batches:
            raise PerdureError(
                f"eval_every is {scenario.eval_every:,}, but the whole stream has only "
                f"{batches:,} batches of {self.batch_size}."
            )
        return replace(scenario, eval_every=scenario.eval_every or max(batches // BLURRY_POINTS, 1))

    def notes(self, settings: Sequence[Setting]) -> list[str]:
        """What a reader of the figures might otherwise take for granted."""
        notes = [
            f"Every seed of {type(head).__name__} starts from the same weights, so its interval is "
            "too narrow. Give a function of (in_features, n_classes) that builds the module."
            for head in self.heads
            if isinstance(head, nn.Module) and self.seeds > 1
        ]
        notes += [
            f"{setting.description['head']} takes no backbone, and reads the pixels themselves."
            for setting in settings
            if self.backbone and "backbone" not in setting.description
        ]
        return notes


def as_list(given: Any) -> tuple[Any, ...]:
    """A list's items, or a single value as the only one."""
    return tuple(given) if isinstance(given, list | tuple) else (given,)
