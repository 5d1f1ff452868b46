"""Continual-learning methods, and their names."""

import re
from importlib.metadata import entry_points

from perdure.errors import unknown
from perdure.methods.agem import AGEM
from perdure.methods.base import Method, Regulariser, Replay
from perdure.methods.cbp import CBP
from perdure.methods.der import DER
from perdure.methods.er import ER
from perdure.methods.er_ace import ERACE
from perdure.methods.ewc import EWC
from perdure.methods.gdumb import GDumb
from perdure.methods.gem import GEM
from perdure.methods.hat import HAT
from perdure.methods.icarl import ICaRL
from perdure.methods.l2 import L2
from perdure.methods.l2_init import L2Init
from perdure.methods.lwf import LwF
from perdure.methods.mas import MAS
from perdure.methods.mir import MIR
from perdure.methods.naive import Joint, Naive
from perdure.methods.own import beside, own_method
from perdure.methods.redo import ReDo
from perdure.methods.shrink_perturb import ShrinkPerturb
from perdure.methods.si import SI
from perdure.naming import read_settings

__all__ = [
    "AGEM",
    "CBP",
    "DER",
    "ER",
    "ERACE",
    "EWC",
    "GEM",
    "HAT",
    "L2",
    "MAS",
    "METHODS",
    "MIR",
    "SI",
    "GDumb",
    "ICaRL",
    "Joint",
    "L2Init",
    "LwF",
    "Method",
    "Naive",
    "ReDo",
    "Regulariser",
    "Replay",
    "ShrinkPerturb",
    "beside",
    "make_method",
    "stored_name",
]

METHODS: dict[str, type[Method]] = {
    kind.name: kind
    for kind in (
        *(Naive, EWC, ER, GEM, HAT, Joint, AGEM, DER, ERACE, MIR, GDumb, ICaRL, SI, MAS, LwF, L2),
        *(CBP, L2Init, ShrinkPerturb, ReDo),
    )
}
_OWN = re.compile(r"(\w[\w.]*?)(?:\.py)?:([^\W\d]\w*)(?:[:,](.*))?")


def make_method(name: str | Method, *, imports: bool = True) -> Method:
    """The method for a name such as `ewc` or `er:memory=500,policy=reservoir`.

    Installed packages add names through the entry-point group `perdure.methods`. The name
    `mine:MyMethod:strength=2` is a class in the file `mine.py`, or in an installed module.

    Args:
        imports: whether such a module may be imported. It must be False for a name that comes
            from a model file.

    >>> make_method("ewc:strength=10").strength
    10.0
    """
    if isinstance(name, Method):
        return name
    kind_name, _, listed = (part.strip() for part in str(name).partition(":"))
    kind = METHODS.get(kind_name.lower())
    if kind is None:
        installed = entry_points(group="perdure.methods")
        if kind_name in installed.names:
            kind = installed[kind_name].load()
        elif own := _OWN.fullmatch(str(name).strip()):
            kind, listed = own_method(own[1], own[2], imports), own[3] or ""
        else:
            raise unknown("method", kind_name, dict.fromkeys([*METHODS, *sorted(installed.names)]))
    return kind(**read_settings(kind.name, kind, listed))


def stored_name(method: Method) -> str:
    """The name from which `make_method` gives this method back, as a model file keeps it."""
    kind, installed = type(method), entry_points(group="perdure.methods")
    if METHODS.get(kind.name) is kind or kind.name in installed.names - METHODS.keys():
        return str(method)
    return f"{kind.__module__}:{kind.__name__}{str(method).removeprefix(kind.name)}"
