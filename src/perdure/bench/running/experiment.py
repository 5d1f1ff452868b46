"""What to run: a scenario, its data, and the product of heads, methods and learning rates."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from torch import nn

from perdure.backbones import is_pretrained, published
from perdure.bench.data.dataset import Dataset, joined
from perdure.bench.loading import is_torch_data, load_dataset
from perdure.bench.metrics import EVALUATIONS
from perdure.bench.running.features import FrozenBackbone
from perdure.bench.running.jobs import Setting
from perdure.bench.running.keys import as_attributes, check_keys, read_keys
from perdure.bench.scenarios.scenario import Scenario
from perdure.errors import PerdureError, listed, unknown
from perdure.learners.base import LearnerSettings
from perdure.learners.neural.modules import OwnModule
from perdure.learners.neural.options import NetworkOptions
from perdure.learners.registry import learner_settings
from perdure.methods import METHODS, Method, beside, make_method
from perdure.naming import read_settings
from perdure.progress import Progress, silent

LISTS = ("heads", "methods", "lr")
ADAPTATIONS = ("frozen", "first", "all")
BLURRY_POINTS = 20
_NAMED = re.compile(r"([^:=]+)=(.+)")

Data = str | Path | Dataset


@dataclass(frozen=True)
class Variant:
    """One of an experiment's methods, at one size of memory.

    Attributes:
        name: what tables call it, if not by perdure's own title for it.
        pinned: the settings that were given, which no grid may change.
    """

    method: Method
    name: str | None
    pinned: frozenset[str]


LEARNER_KEYS = tuple(one.name for one in fields(NetworkOptions))
"""The attributes that go to each learner as they are."""


@dataclass(frozen=True)
class Experiment(NetworkOptions, Scenario):
    """A sweep. It takes every attribute of `Scenario` and of `NetworkOptions`, and these.

    Attributes:
        data: digits, mnist, fashion-mnist, kmnist, cifar10, cifar100, cub200, a folder or an .npz.
            `domains` takes one for each task. In Python also a `Dataset`, or PyTorch's.
        encoder: a frozen image model that turns pictures into features.
        validation: test on this share of the training rows instead of on the test rows.
        heads: mlp, res, hcn or mhc:SHARE, each with optional +lwn, +bn or +ebm; or exact, ncm, lda
            or fecam, with settings as in exact:width=512. In Python also `LearnerSettings`,
            modules, or functions of (in_features, n_classes) that build one.
        methods: naive, joint, er, der, er-ace, mir, gdumb, icarl, gem, agem, ewc, si, mas, l2, lwf,
            hat, cbp, l2-init, shrink-perturb, redo or FILE:CLASS, with settings as in
            der:alpha=0.2,lr=0.03. NAME=METHOD names its row. The closed-form heads take none.
        memory: the examples kept in all. Every method that has a `memory`, and is not given one
            itself, runs at each size.
        lr: the learning rates, for every method that has none of its own.
        seeds: how many seeds.
        first_seed: where the seeds start.
        lwn: what `+lwn` normalises: `hidden`, `input` or `both`. The default is `hidden` for
            pixels and otherwise `both`, as in the papers.
        evaluate: `final`, `needed`, `seen` or `all` cells of the accuracy matrix. The default is
            `seen` for `domains` and under the class mask `seen`, and otherwise `needed`.
        baseline: the head, method or name to pair the others with. The default is the first.
        folder: where the file of a method such as `mine:MyMethod` lies.
    """

    _: KW_ONLY
    data: Data | Sequence[Data] | Any
    encoder: str | None = None
    validation: float | None = None
    heads: Sequence[str | OwnModule | LearnerSettings] = ("mlp", "hcn", "mhc:0.7+lwn")
    methods: Sequence[str | Method] = ("naive",)
    memory: Sequence[int] = ()
    lr: Sequence[float] = (0.01,)
    seeds: int = 10
    first_seed: int = 0
    lwn: str | None = None
    evaluate: str | None = None
    baseline: str | None = None
    folder: Path | None = None

    def __post_init__(self) -> None:
        Scenario.__post_init__(self)
        object.__setattr__(self, "memory", as_list(self.memory))
        for name in LISTS:
            if not (values := as_list(getattr(self, name))):
                raise PerdureError(f"{name} is empty. Give at least one, or leave it out.")
            object.__setattr__(self, name, values)
        if (count := len(self._data)) != 1 and (not count or self.scenario != "domains"):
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
        if self.adapt not in (*ADAPTATIONS, None):
            raise unknown("adapt", self.adapt, ADAPTATIONS)
        if self.adapt and not self.backbone:
            raise PerdureError("adapt says how a pretrained backbone learns, so give a backbone.")
        if (self.adapt in ("frozen", "first") and self._changes_pixels) or (
            self.adapt == "first" and not self.has_boundaries
        ):
            raise PerdureError(f"adapt={self.adapt} cannot go with the scenario {self.scenario}.")
        learners = self.learners()
        if self.baseline is not None:
            object.__setattr__(self, "baseline", self._as_tables_spell(self.baseline, learners))

    def _as_tables_spell(self, baseline: str, learners: Sequence[LearnerSettings]) -> str:
        described = [one.description() for one in learners]
        methods = [one["method"] for one in described if one["method"]]
        names = [one["head"] for one in described] + [one.partition(":")[0] for one in methods]
        names += [one.name for one in self.variants() if one.name]
        methods += [str(one.method) for one in self.variants(sized=False)]
        spellings = [baseline, baseline.strip().lower()]
        for spell in (lambda: self._learner(baseline, adapt=None), lambda: self._made(baseline)):
            with suppress(PerdureError):
                spellings.append(str(spell()))
        for spelling in spellings:
            if spelling in names + methods:
                return spelling
        raise unknown("baseline", baseline, dict.fromkeys(names + methods))

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "Experiment":
        """Build one from the plain values of a TOML table, checking their names and types."""
        return cls._checked(keys, None)

    @classmethod
    def _checked(cls, keys: Mapping[str, Any], folder: Path | None) -> "Experiment":
        settings = as_attributes(keys)
        check_keys(cls, settings)
        for name in ("scenario", "data"):
            if name not in settings:
                raise PerdureError(f"The experiment needs its {name}: give --{name} or the key.")
        return cls(**settings, folder=folder)

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> "Experiment":
        """Read a file whose keys are the attributes. Its data and own methods lie beside it."""
        return cls.from_keys_of(Path(path), read_keys(Path(path)) | overrides)

    @classmethod
    def from_keys_of(cls, path: Path, keys: Mapping[str, Any]) -> "Experiment":
        """`from_keys`, with a method such as `mine:MyMethod` taken from beside the file `path`."""
        return cls._checked(keys, path.parent.resolve())

    @property
    def seed_list(self) -> list[int]:
        return list(range(self.first_seed, self.first_seed + self.seeds))

    @property
    def _data(self) -> tuple[Any, ...]:
        is_pair = self.scenario != "domains" and is_torch_data(self.data)
        return (self.data,) if is_pair else as_list(self.data)

    @property
    def _changes_pixels(self) -> bool:
        return self.scenario in ("permuted", "rotated", "plasticity")

    @property
    def _is_pretrained(self) -> bool:
        return self.backbone is not None and is_pretrained(self.backbone, self.adapt)

    def dataset(self, device: str = "cpu", progress: Progress = silent) -> Dataset:
        """Load the data, and join several data sets into one with a domain for each."""
        how = (self.encoder, self.image_size, device, progress)
        publisher = published(self.backbone, self.image_size, self.adapt) if self.backbone else None
        load = partial(load_dataset, publisher=publisher)
        sets = [one if isinstance(one, Dataset) else load(one, *how) for one in self._data]
        return sets[0] if len(sets) == 1 else joined(sets)

    def evaluation(self, resolved: Scenario) -> str:
        """`evaluate`, or its default for the scenario."""
        wants_curve = resolved.masking == "seen" or self.scenario == "domains"
        return self.evaluate or ("seen" if wants_curve else "needed")

    def _learner(self, head: Any, usual_lwn: str = "hidden", **varied: Any) -> LearnerSettings:
        shared = {name: getattr(self, name) for name in LEARNER_KEYS}
        return learner_settings(head, lwn=self.lwn or usual_lwn, **shared | varied)

    def _made(self, method: str | Method) -> Method:
        with beside(self.folder) if self.folder else nullcontext():
            return make_method(method)

    def variants(self, sized: bool = True) -> list[Variant]:
        """Each method at each size of `memory`."""
        found = []
        for given in self.methods:
            name = None
            if isinstance(given, str) and (named := _NAMED.fullmatch(given)):
                name, given = named[1].strip(), named[2].strip()
            method = self._made(given)
            if type(method) not in METHODS.values() and method.title != method.name:
                name = name or method.title
            pinned = frozenset(re.findall(r"(\w+)\s*=", str(given)))
            if (
                not (sized and self.memory and "memory" in settings_of(method))
                or "memory" in pinned
            ):
                found.append(Variant(method, name, pinned))
                continue
            # So many rows from each task would be several times the budget of the others.
            in_all = {"policy": "task-balanced"} if vars(method).get("policy") == "per-task" else {}
            for size in self.memory:
                at_size = with_settings(method, {"memory": size} | in_all)
                found.append(Variant(at_size, name, pinned | {"memory"}))
        return found

    def _planned(self, usual_lwn: str) -> Iterator[tuple[LearnerSettings, str | None, bool]]:
        """Each learner, its name, and whether it reads features in place of the backbone."""
        for variant, head, rate in product(self.variants(), self.heads, self.lr):
            # A method that wraps the backbone, as with prompts, needs it in the network.
            is_apart = self.adapt in ("frozen", "first") and not variant.method.overrides("wrap")
            if self.adapt == "first" and not is_apart:
                raise PerdureError(
                    f"{variant.method.name} wraps the backbone. Use adapt=frozen or all."
                )
            own = dict.fromkeys(["backbone", "adapt", "image_size"] * is_apart)
            learner = self._learner(head, usual_lwn, method=variant.method, lr=float(rate), **own)
            is_network = bool(learner.description()["method"])
            if self.adapt == "all" and not is_network:
                raise PerdureError(f"{learner} trains no backbone. Use adapt=frozen or first.")
            if is_apart and self.augment:
                raise PerdureError("Cached features cannot be augmented. Use adapt=all.")
            is_apart |= not is_network and self._is_pretrained and not self._changes_pixels
            yield learner, variant.name if is_network else None, is_apart

    def learners(self, usual_lwn: str = "hidden") -> list[LearnerSettings]:
        """Each head under each method at each rate."""
        return [learner for learner, _, _ in self._planned(usual_lwn)]

    def settings(self, dataset: Dataset) -> list[Setting]:
        """Every distinct setting, checked against the data."""
        if self.validation is not None:
            dataset = dataset.for_validation(self.validation)
        if self.pad:
            dataset = dataset.padded(self.pad)
        scenario = self._with_anytime_points(self.resolved(dataset), dataset)
        if self._is_pretrained:  # It normalises the pixels itself.
            scenario = replace(scenario, pixels="unit")
        eval_rows = scenario.eval_every and scenario.eval_every * self.batch_size
        reads_pixels = dataset.image_shape and not self.backbone
        distinct: dict[str, Setting] = {}
        for learner, name, is_apart in self._planned("hidden" if reads_pixels else "both"):
            frozen = FrozenBackbone(str(self.backbone), self.adapt or "frozen", self.image_size)
            setting = Setting(
                dataset, scenario, learner, eval_rows, name, frozen if is_apart else None
            )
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
        dataset, scenario = settings[0].dataset, settings[0].scenario
        order, used = scenario.ordered_classes(dataset, 0), scenario.class_ranges(dataset)[-1].stop
        if left := [str(dataset.classes[place]) for place in order[used:]]:
            by_seed = " for seed 0, and others for other seeds" * (self.class_order == "shuffled")
            notes.append(
                f"The tasks use {used} of {len(order)} classes. Left out: {listed(left)}{by_seed}."
            )
        return notes


def settings_of(method: Method) -> list[str]:
    """The names of a method's settings, less its rate."""
    return [one.name for one in fields(method) if one.name != "lr"]


def with_settings(method: Method, values: Mapping[str, Any]) -> Method:
    """The values are read as text, so that they are checked and spelt as `--method` does it."""
    text = ",".join(f"{name}={value}" for name, value in values.items())
    return replace(method, **read_settings(method.name, type(method), text))


def as_list(given: Any) -> tuple[Any, ...]:
    """A list's items, or a single value as the only one."""
    return tuple(given) if isinstance(given, list | tuple) else (given,)
