"""A method of the user's own, from a file beside the study."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle

from perdure.errors import PerdureError, unknown
from perdure.methods.base import Method

_folder: ContextVar[Path] = ContextVar("folder")
_loaded: set[str] = set()
"""The modules that were read from a study's folder, which another study's may replace."""


@contextmanager
def beside(folder: str | Path) -> Iterator[None]:
    """Look for the file of a name such as `mine:MyMethod` in `folder`, not the current one."""
    token = _folder.set(Path(folder))
    try:
        yield
    finally:
        _folder.reset(token)


def own_method(module_name: str, class_name: str, imports: bool) -> type[Method]:
    """The class. Without `imports`, only from a module that the program has imported itself."""
    if imports:
        module = _imported(module_name)
    elif module_name in sys.modules:
        module = sys.modules[module_name]
    else:
        raise PerdureError(
            f"The method {module_name}:{class_name} is not perdure's own, and a model file never "
            f"causes an import. If you trust {module_name}, import it before you load the model, "
            "or install it under the entry-point group perdure.methods."
        )
    kinds = {
        name: kind
        for name, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, Method)
    }
    if class_name not in kinds:
        raise unknown(
            f"subclass of perdure.Method in {module_name}", class_name, kinds or ["(none)"]
        )
    return kinds[class_name]


def _imported(name: str) -> ModuleType:
    folder, top = _folder.get(Path()).resolve(), name.partition(".")[0]
    importlib.invalidate_caches()
    found = PathFinder.find_spec(top, [str(folder)])
    if found and top in sys.modules and vars(sys.modules[top]).get("__file__") != found.origin:
        if top not in _loaded:
            raise PerdureError(f"Another module is called {top} already. Rename {found.origin}.")
        while _loaded:
            sys.modules.pop(_loaded.pop(), None)
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's own import failed, and its traceback says where.
        raise PerdureError(f"There is no {name}.py in {folder}, and no such package.") from None
    finally:
        sys.path.remove(str(folder))
    for new in set(sys.modules) - before:
        file, top = getattr(sys.modules[new], "__file__", None), new.partition(".")[0]
        if file and (Path(file).parent == folder or Path(file).is_relative_to(folder / top)):
            _loaded.add(new)
            # Workers may be on other machines, so they are sent the code itself.
            cloudpickle.register_pickle_by_value(sys.modules[new])
    return module
