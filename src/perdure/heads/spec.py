"""The names of heads, such as `mhc:0.7+lwn`, and the settings that go with them."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

from perdure.errors import PerdureError, unknown

BODIES = ("mlp", "res", "hcn", "mhc:SHARE")
OPTIONS = ("lwn", "bn", "ebm")
GATE_SOURCES = ("input", "previous")
LWN_PLACES = ("hidden", "input", "both")
INITS = ("glorot", "pytorch")


@dataclass(frozen=True)
class HeadSpec:
    """Everything about a head but its numbers of inputs and outputs.

    Attributes:
        body: `mlp`, `res`, `hcn` or `mhc`.
        share: the share of its gate's units that `mhc` keeps for each example.
        options: any of `lwn`, `bn` and `ebm`.
        hidden: the width of every hidden layer.
        depth: the number of hidden layers.
        gate_source: gates read the head's `input`, as in the authors' code, or the `previous`
            layer, as in their equations.
        lwn: where `+lwn` normalises: between `hidden` layers (the papers' choice for pixels),
            on the `input`, or on `both` (their choice for encoder features).
        init: `glorot` starts weights Glorot-uniform and biases at zero, as the papers do.
            `pytorch` starts both as `torch.nn.Linear` does.
        dropout: the share of each hidden layer's output that is zeroed in training.
    """

    body: str
    share: float = 1.0
    options: tuple[str, ...] = ()
    hidden: int = 100
    depth: int = 2
    gate_source: str = "input"
    lwn: str = "hidden"
    _: KW_ONLY
    init: str = "glorot"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.gate_source not in GATE_SOURCES:
            raise unknown("gate source", self.gate_source, GATE_SOURCES)
        if self.lwn not in LWN_PLACES:
            raise unknown("place for LWN", self.lwn, LWN_PLACES)
        if self.init not in INITS:
            raise unknown("init", self.init, INITS)
        if not 0 <= self.dropout < 1:
            raise PerdureError(f"dropout is a share from 0 to below 1, not {self.dropout}.")
        if self.hidden < 1:
            raise PerdureError(f"hidden must be at least 1, not {self.hidden}.")
        least = 1 if self.body == "mlp" and not {"lwn", "bn"} & set(self.options) else 2
        if self.depth < least:
            raise PerdureError(f"{self.name} needs a depth of at least {least}, not {self.depth}.")

    @classmethod
    def parse(cls, name: str, **settings: Any) -> "HeadSpec":
        """Read a name such as `mhc:0.7+lwn`. Keywords set the other attributes."""
        first, *options = (part.strip() for part in name.lower().split("+"))
        body, colon, share = first.partition(":")
        if body != "mhc" and (colon or body not in BODIES):
            raise unknown_head(name)
        for option in options:
            if option not in OPTIONS:
                raise unknown("head option", option, OPTIONS)
        ordered = tuple(option for option in OPTIONS if option in options)
        return cls(body, _read_share(share, name) if body == "mhc" else 1.0, ordered, **settings)

    @property
    def name(self) -> str:
        first = f"mhc:{self.share:g}" if self.body == "mhc" else self.body
        return "+".join((first, *self.options))

    def described(self) -> dict[str, Any]:
        """The fields as a result's key holds them: those that format 1 lacks only if changed."""
        unchanged = [
            key for key in ("init", "dropout") if getattr(self, key) == getattr(HeadSpec, key)
        ]
        return {key: value for key, value in asdict(self).items() if key not in unchanged}

    @property
    def is_gated(self) -> bool:
        return self.body in ("hcn", "mhc")

    def has_lwn_on(self, place: str) -> bool:
        return "lwn" in self.options and self.lwn in (place, "both")


def unknown_head(name: str, learners: Iterable[str] = ()) -> PerdureError:
    """The error for a name that is no network's, nor one of the `learners` that would do too."""
    error = unknown("head", name, [*BODIES, *learners])
    return PerdureError(f"{error} Add +lwn, +bn or +ebm to a network, as in mhc:0.7+lwn.")


def _read_share(text: str, name: str) -> float:
    problem = PerdureError(
        f"{name!r} needs the share of units to keep, above 0 and at most 1, as in mhc:0.7."
    )
    try:
        share = float(text)
    except ValueError:
        raise problem from None
    if not 0 < share <= 1:
        raise problem
    return share
