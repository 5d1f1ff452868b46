"""The choices that are made once, when a model is first taught."""

from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from perdure.errors import PerdureError, unknown
from perdure.heads import HeadSpec
from perdure.heads.spec import CLOSED_FORM
from perdure.learners.closed_form import ClosedFormLearner
from perdure.learners.exact import ExactLearner
from perdure.learners.ncm import NearestMeanLearner
from perdure.learners.random_layer import default_width
from perdure.learners.scaling import SCALINGS
from perdure.methods import make_method
from perdure.teaching.network import NetworkLearner

AnyLearner = ClosedFormLearner | NetworkLearner

MAX_RANDOM_WEIGHTS = 1 << 28
RANGES = {
    "width": (1, 16_384),
    "hidden": (1, 8_192),
    "batch_size": (1, 65_536),
    "epochs": (1, 10_000),
    "seed": (0, 2**32 - 1),
}
BOUNDED_REPLAY = "er:memory=2000,policy=reservoir"
"""What a bare `er` means here. The papers' 50 rows for each task would grow with every lesson."""


@dataclass(frozen=True)
class Settings:
    """Which learner a model uses. `ContinualClassifier` describes each field."""

    head: str = "exact"
    method: str = "naive"
    width: int | None = None
    scaling: str = "auto"
    hidden: int = 100
    lr: float = 0.01
    batch_size: int = 10
    epochs: int | None = None
    seed: int = 0

    @property
    def is_closed_form(self) -> bool:
        return self.head in CLOSED_FORM

    def checked(self) -> "Settings":
        """These settings in their one spelling, or an error that names the one at fault."""
        whole: dict[str, Any] = {}
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("width", "epochs"):
                continue
            if not isinstance(value, Integral) or not least <= int(value) <= most:
                raise PerdureError(
                    f"{name} must be a whole number from {least} to {most:,}, not {value!r}."
                )
            whole[name] = int(value)
        if not isinstance(self.lr, Real) or not 0 < self.lr < float("inf"):
            raise PerdureError(f"lr must be a number above zero, not {self.lr!r}.")
        if self.scaling not in SCALINGS:
            raise unknown("scaling", self.scaling, SCALINGS)
        if not isinstance(self.head, str):
            raise PerdureError("head must be a name, such as 'exact' or 'mhc:0.1+lwn'.")
        head, method = self.head.strip().lower(), make_method(self.method)
        if head not in CLOSED_FORM:
            head = HeadSpec.parse(head).name
        elif method.name != "naive":
            raise PerdureError(
                f"{head} forgets nothing, so it takes no method. {method.name} goes with a "
                "network, such as the head mhc:0.1+lwn."
            )
        if method.sees_all_tasks:
            raise PerdureError(f"{method.name} needs all lessons at once. exact gives its result.")
        # The method keeps the user's spelling, since `er` and `er:memory=50` differ here.
        spelled = str(self.method).replace(" ", "").lower()
        return replace(self, head=head, method=spelled, lr=float(self.lr), **whole)

    def resolved(self, n_features: int) -> "Settings":
        """With the defaults that later releases may change written out, as a file keeps them."""
        settings = self.checked()
        if settings.head == "exact":
            settings = replace(settings, width=settings.width or default_width(n_features))
            if n_features * (settings.width or 0) > MAX_RANDOM_WEIGHTS:
                most = MAX_RANDOM_WEIGHTS // n_features
                raise PerdureError(f"With {n_features:,} features, width can be at most {most:,}.")
        return replace(settings, method=BOUNDED_REPLAY) if settings.method == "er" else settings

    def difference(self, other: "Settings") -> str | None:
        """The first setting in which the two differ, in words."""
        for field in fields(self):
            mine, theirs = getattr(self, field.name), getattr(other, field.name)
            if mine != theirs:
                return f"{field.name} {mine}, not {theirs}"
        return None

    def learner(self, n_features: int, n_classes: int, device: str) -> AnyLearner:
        if self.head == "exact":
            return ExactLearner(n_features, n_classes, self.seed, device, self.width, self.scaling)
        if self.head == "ncm":
            return NearestMeanLearner(n_features, n_classes, self.seed, device, self.scaling)
        return NetworkLearner(self, n_features, n_classes, device)
