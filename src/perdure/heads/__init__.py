"""The papers' heads and layers, as `torch.nn.Module`s."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure.heads.spec import HeadSpec

if TYPE_CHECKING:
    from perdure.heads.head import Head, make_head
    from perdure.heads.layers import LWN, Highway

__all__ = ["LWN", "Head", "HeadSpec", "Highway", "make_head"]


def __getattr__(name: str) -> Any:
    """The modules come on first use, so that a head's name can be checked without PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'perdure.heads' has no attribute {name!r}")
    module = "layers" if name in ("LWN", "Highway") else "head"
    return getattr(import_module(f"perdure.heads.{module}"), name)
