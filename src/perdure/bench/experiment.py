"""What to run: a scenario, its data, and the product of heads, methods and learning rates."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, get_args

from perdure.bench.dataset import Dataset
from perdure.bench.loading import NAMES
from perdure.bench.metrics import EVALUATIONS
from perdure.bench.runner import Setting
from perdure.bench.scenario import Scenario
from perdure.errors import PerdureError, unknown
from perdure.learners.base import LearnerSettings
from perdure.learners.registry import learner_settings
from perdure.methods import Method, make_method
from perdure.network.custom import OwnModule

FLAG_SPELLINGS = {"head": "heads", "method": "methods"}
LISTS = {"heads": (str,), "methods": (str,), "lr": (int, float)}


@dataclass(frozen=True)
class Experiment(Scenario):
    """A sweep. It takes every attribute of `Scenario`, and these.

    Attributes:
        data: a known name, a path, or a `Dataset`.
        encoder, image_size: the frozen image model that turns pictures into features.
        validation: test on this share of the training rows instead of on the test rows.
        heads: names, modules of your own, or functions of (in_features, n_classes) that build them.
        methods: names or `Method`s. The closed-form heads take none.
        seeds, first_seed: how many seeds, and where they start.
        hidden, depth, gate_source, lwn: as in `HeadSpec`. By default `+lwn` also normalises the
            input unless it is pixels, as in the papers.
        evaluate: `final`, `needed` or `all` cells of the accuracy matrix.
        baseline: the head that the others are paired with. The default is the first.
    """

    _: KW_ONLY
    data: str | Path | Dataset
    encoder: str | None = None
    image_size: int | None = None
    validation: float | None = None
    heads: Sequence[str | OwnModule] = ("mlp", "hcn", "mhc:0.7+lwn")
    methods: Sequence[str | Method] = ("naive",)
    lr: Sequence[float] = (0.01,)
    batch_size: int = 10
    seeds: int = 10
    first_seed: int = 0
    hidden: int = 100
    depth: int = 2
    gate_source: str = "input"
    lwn: str | None = None
    evaluate: str = "needed"
    baseline: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in LISTS:
            given = getattr(self, name)
            listed = tuple(given) if isinstance(given, list | tuple) else (given,)
            if not listed:
                raise PerdureError(f"{name} is empty. Give at least one, or leave it out.")
            object.__setattr__(self, name, listed)
        for name, least in (("batch_size", 1), ("seeds", 1), ("first_seed", 0)):
            if getattr(self, name) < least:
                raise PerdureError(f"{name} must be at least {least}, not {getattr(self, name)}.")
        if not all(0 < rate < math.inf for rate in self.lr):
            raise PerdureError(f"Every learning rate must be above zero, not {list(self.lr)}.")
        if self.evaluate not in EVALUATIONS:
            raise unknown("evaluation", self.evaluate, EVALUATIONS)
        for method in self.methods:
            make_method(method)
        names = [self._head_name(head) for head in self.heads]
        if self.baseline is not None:
            given = self.baseline if self.baseline in names else self._head_name(self.baseline)
            if given not in names:
                raise unknown("baseline", self.baseline, names)
            object.__setattr__(self, "baseline", given)

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "Experiment":
        """Build one from the plain values of a TOML table, checking their names and types."""
        kinds = {field.name: field.type for field in fields(cls)} | {"data": str | Path}
        settings = _spelled_as_attributes(keys)
        for name, value in settings.items():
            if name not in kinds:
                raise unknown("key", name, kinds)
            _check_type(name, value, kinds[name])
        for name in ("scenario", "data"):
            if name not in settings:
                raise PerdureError(f"The experiment needs its {name}: give --{name} or the key.")
        return cls(**settings)

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> "Experiment":
        """Read a file whose keys are the attributes. Its `data` is relative to the file."""
        path = Path(path)
        try:
            keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise PerdureError(f"{path} is not TOML in UTF-8: {error}") from error
        if isinstance(data := keys.get("data"), str) and data not in NAMES:
            keys["data"] = path.parent / Path(data).expanduser()
        return cls.from_keys(_spelled_as_attributes(keys) | overrides)

    @property
    def seed_list(self) -> list[int]:
        return list(range(self.first_seed, self.first_seed + self.seeds))

    def _learner(self, head: Any, usual_lwn: str = "hidden", **training: Any) -> LearnerSettings:
        shape = {"hidden": self.hidden, "depth": self.depth, "gate_source": self.gate_source}
        return learner_settings(head, lwn=self.lwn or usual_lwn, **shape, **training)

    def _head_name(self, given: str | OwnModule) -> str:
        return str(self._learner(given))

    def settings(self, dataset: Dataset) -> list[Setting]:
        """Every distinct setting, checked against the data."""
        if self.validation is not None:
            dataset = dataset.for_validation(self.validation)
        scenario = self.resolved(dataset)
        usual_lwn = "hidden" if dataset.image_shape else "both"
        distinct: dict[str, Setting] = {}
        for method in map(make_method, self.methods):
            for head in self.heads:
                for rate in self.lr:
                    training = {"method": method, "lr": float(rate), "batch_size": self.batch_size}
                    setting = Setting(dataset, scenario, self._learner(head, usual_lwn, **training))
                    setting.check()
                    distinct.setdefault(setting.key, setting)
        return list(distinct.values())


def _spelled_as_attributes(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be written as their flags are: `first-examples`, `head`."""
    return {FLAG_SPELLINGS.get(key, key.replace("-", "_")): value for key, value in keys.items()}


def _check_type(name: str, value: object, annotation: object) -> None:
    allowed = LISTS.get(name) or get_args(annotation) or (annotation,)
    allowed = (*allowed, int) if float in allowed else allowed
    values = value if name in LISTS and isinstance(value, list | tuple) else [value]
    if not all(
        type(one) in allowed or (isinstance(one, Path) and name == "data") for one in values
    ):
        words = {str: "text in quotes", float: "a number", int: "a whole number"}
        wanted = next((word for kind, word in words.items() if kind in allowed), "true or false")
        raise PerdureError(f"{name} must be {wanted}, not {value!r}.")
