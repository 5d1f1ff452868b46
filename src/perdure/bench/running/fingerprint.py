"""A hash of a user's code and of all that it reaches, so that an edit counts as a new setting."""

import dis
import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_FOUNDATIONS = {"perdure", "torch", "numpy", *sys.stdlib_module_names}
_FINDS_CODE_AT_RUN_TIME = {"eval", "exec", "globals", "__import__", "import_module"}
_BOOKKEEPING = {"_abc_impl", "_is_protocol"}


class NoFingerprint(Exception):
    """The code reaches something whose changes cannot be seen. The message says what."""


def fingerprint(things: Iterable[object]) -> str:
    """A hash of classes, functions and objects, with the functions and values that they name.

    Comments, line numbers and file names do not count. An installed package counts by its version
    and the one file that is used.
    """
    walk = _Walk()
    try:
        walk.add(list(things))
    except RecursionError:
        raise NoFingerprint("it holds objects that are nested too deeply") from None
    return walk.digest.hexdigest()[:16]


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        # By id. The objects are kept so that no id is used again.
        self._met: dict[int, tuple[int, object]] = {}

    def add(self, *things: object) -> None:
        for thing in things:
            if thing is None or thing is ... or isinstance(thing, int | float | complex | str):
                self.digest.update(f"{thing!r},".encode(errors="backslashreplace"))
            elif isinstance(thing, bytes | bytearray):
                self.digest.update(thing)
            elif type(thing) is tuple:
                self.add(len(thing), *thing)
            elif id(thing) in self._met:
                self.add("again", self._met[id(thing)][0])
            else:
                self._met[id(thing)] = len(self._met), thing
                self.add(*_parts(thing))


def _parts(thing: Any) -> Iterable[object]:
    if isinstance(thing, torch.Tensor):
        values = thing.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
        return str(thing.dtype), tuple(thing.shape), thing.requires_grad, values.numpy().tobytes()
    if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        return str(thing.dtype), thing.shape, thing.tobytes()
    if isinstance(thing, set | frozenset):
        return sorted(fingerprint([one]) for one in thing)
    if type(thing) is list:
        return (tuple(thing),)
    if type(thing) is dict:
        return (tuple(thing.items()),)
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
    if isinstance(thing, ModuleType):
        return _package(thing.__name__) or (thing.__name__, _file_of(thing))
    if isinstance(thing, FunctionType):
        return _function_parts(thing)
    if isinstance(thing, type):
        return _class_parts(thing)
    if isinstance(thing, property):
        return thing.fget, thing.fset
    if isinstance(thing, cached_property):
        return (thing.func,)
    if hasattr(thing, "__wrapped__"):  # Static and class methods, and cached functions.
        return thing.__wrapped__, getattr(thing, "__self__", None)
    if inspect.ismethod(thing):
        return thing.__func__, thing.__self__
    if inspect.isbuiltin(thing) or inspect.isdatadescriptor(thing):
        return (getattr(thing, "__name__", ""), _file_if_own(getattr(thing, "__module__", None)))
    return _pickled_parts(thing)


def _pickled_parts(thing: object) -> Iterable[object]:
    try:
        parts = thing.__reduce_ex__(4)
    except Exception as error:  # Each library refuses in its own way.
        raise NoFingerprint(f"it uses a {type(thing).__name__}, which cannot be read") from error
    return (type(thing), *(tuple(one) if isinstance(one, Iterator) else one for one in parts))


def _package(module_name: str | None) -> tuple[object, ...]:
    """What stands for an installed module, or nothing if it is the user's own."""
    top, module = str(module_name).partition(".")[0], sys.modules.get(str(module_name))
    if top in _FOUNDATIONS:
        return (top,)
    file = Path(getattr(module, "__file__", None) or "")
    if top == "__main__" or not {"site-packages", "dist-packages"} & set(file.parts):
        return ()
    return top, str(getattr(sys.modules[top], "__version__", "")), _file_of(module)


def _file_of(module: ModuleType | None) -> bytes:
    file = Path(getattr(module, "__file__", None) or "")
    return hashlib.sha256(file.read_bytes()).digest() if file.is_file() else b""


def _file_if_own(module_name: str | None) -> object:
    return _package(module_name) or _file_of(sys.modules.get(str(module_name)))


def _class_parts(kind: type) -> Iterable[object]:
    if package := _package(kind.__module__):
        return (*package, kind.__qualname__)
    members = [
        (name, member)
        for name, member in sorted(vars(kind).items())
        if name not in _BOOKKEEPING and (_is_written(member) or not name.startswith("__"))
    ]
    return kind.__qualname__, kind.__bases__, *members


def _is_written(member: object) -> bool:
    """Whether a special method is the user's, and not one that `dataclass` generated."""
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return (
        isinstance(function, FunctionType) and "__create_fn__" not in function.__code__.co_qualname
    )


def _function_parts(function: FunctionType) -> Iterable[object]:
    if package := _package(function.__globals__.get("__name__")):
        return (*package, function.__qualname__, getattr(function, "__wrapped__", None))
    enclosed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The enclosing function has not set it.
            enclosed.append(cell.cell_contents)
    steps = list(_instructions(function.__code__))
    names = sorted({step.argval for step in steps if step.opcode in dis.hasname})
    read = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    if found := _FINDS_CODE_AT_RUN_TIME & {*read, *{"import_module"} & {*names}}:
        raise NoFingerprint(f"{function.__qualname__} calls {min(found)}")
    reached = [function.__globals__[name] for name in read if name in function.__globals__]
    reached += [*enclosed, *_imported(steps, function.__globals__)]
    for one in reached:  # It grows as it is walked, for a name such as package.module.function.
        if isinstance(one, ModuleType) and not _package(one.__name__):
            members = (vars(one)[name] for name in names if name in vars(one))
            reached += [member for member in members if all(member is not r for r in reached)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, *reached


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(steps: list[dis.Instruction], scope: Mapping[str, Any]) -> Iterator[ModuleType]:
    """The modules that a function imports in its body."""
    for n, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, names = steps[n - 2].argval, steps[n - 1].argval
            with suppress(ImportError):
                yield importlib.__import__(step.argval, scope, None, names, level)
