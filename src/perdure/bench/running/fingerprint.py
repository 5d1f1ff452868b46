"""A hash of a user's code and of the values that it names, so that an edit is a new setting.

Pickle does the walking. A function counts as it was loaded, and not as its file now reads: a file
that is edited while a notebook still runs the old code must not lend that code its new hash.
"""

import dis
import hashlib
import inspect
import io
import pickle
import sys
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_FOUNDATIONS = {"perdure", "torch", "numpy", *sys.stdlib_module_names}
_FINDS_CODE_AT_RUN_TIME = {"eval", "exec", "globals", "__import__", "import_module"}
_BOOKKEEPING = ("__", "_abc_", "_is_protocol")


class NoFingerprint(Exception):
    """The code reaches something whose changes cannot be seen. The message says what."""


def fingerprint(thing: object) -> str:
    """Comments, line numbers and file names do not count."""
    try:
        _Flattener(flat := io.BytesIO()).dump(thing)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
        raise NoFingerprint(f"it uses what cannot be read ({error})") from error
    return hashlib.sha256(flat.getvalue()).hexdigest()[:16]


class _Flattener(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.fast = True  # Otherwise the bytes depend on which equal strings are one object.
        self._met: list[object] = []

    def persistent_id(self, thing: Any) -> object:
        """What stands for a thing that pickle would only name, refuse, or write unevenly."""
        if isinstance(thing, torch.Tensor):
            values = thing.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
            return str(thing.dtype), [*thing.shape], thing.requires_grad, values.numpy().tobytes()
        if isinstance(thing, set | frozenset):
            return sorted(map(fingerprint, thing))
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names
        if isinstance(thing, property | cached_property):
            return [thing.fget if isinstance(thing, property) else thing.func]
        if isinstance(thing, type | FunctionType | ModuleType):
            if any(thing is one for one in self._met):
                return thing.__name__
            self._met.append(thing)
            return [
                thing.__name__,
                _installed(thing) or _own(thing),
                vars(thing).get("__wrapped__"),
            ]
        wrapped = None if inspect.ismethod(thing) else getattr(thing, "__wrapped__", None)
        return wrapped and [wrapped]  # Static and class methods, and cached functions.


def _installed(thing: Any) -> object:
    """For what belongs to a package, its version and the one file that is used."""
    name = getattr(thing, "__globals__", {}).get("__name__") or vars(thing).get("__module__")
    name = name if isinstance(name, str) else getattr(thing, "__module__", thing.__name__)
    if (top := name.partition(".")[0]) in _FOUNDATIONS:
        return top
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    if top == "__main__" or not {"site-packages", "dist-packages"} & set(file.parts):
        return None
    return str(getattr(sys.modules[top], "__version__", "")), file.read_bytes()


def _own(thing: type | FunctionType | ModuleType) -> object:
    if not isinstance(thing, FunctionType):
        members = {
            name: member
            for name, member in sorted(vars(thing).items())
            if not name.startswith(_BOOKKEEPING) or _is_written(member)
        }
        return getattr(thing, "__bases__", ()), members
    names, file = sorted(_names(thing.__code__)), Path(thing.__code__.co_filename)
    found = _FINDS_CODE_AT_RUN_TIME.intersection(names)
    # Modules have a method of the name eval. Only the built-in one is loaded as a global.
    if "eval" in found and not any(
        (step.opname, step.argval) == ("LOAD_GLOBAL", "eval") for step in dis.Bytecode(thing)
    ):
        found.remove("eval")
    if found:
        raise NoFingerprint(f"{thing.__qualname__} calls {min(found)}")
    # A module that the function imports in its body may not be loaded yet, so its source counts.
    unbound = [name for name in names if name not in thing.__globals__]
    beside = (file.parent.joinpath(*name.split(".")) for name in unbound if name)
    sources = [p for one in beside for p in (one.with_suffix(".py"), *sorted(one.glob("*.py")))]
    return (
        (thing.__code__, thing.__defaults__, thing.__kwdefaults__),
        [thing.__globals__[name] for name in names if name not in unbound],
        [cell.cell_contents for cell in thing.__closure__ or ()],
        [source.read_bytes() for source in sources if source.is_file() and source != file],
    )


def _is_written(member: object) -> bool:
    """Whether a special method is the user's, and not one that `dataclass` generated."""
    code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
    return isinstance(code, CodeType) and "__create_fn__" not in code.co_qualname


def _names(code: CodeType) -> set[str]:
    inner = (_names(one) for one in code.co_consts if isinstance(one, CodeType))
    return set(code.co_names).union(*inner)
