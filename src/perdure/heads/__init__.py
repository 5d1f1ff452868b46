"""The papers' heads and layers, as `torch.nn.Module`s."""

from perdure.heads.head import Head, make_head
from perdure.heads.layers import LWN, Highway
from perdure.heads.spec import HeadSpec

__all__ = ["LWN", "Head", "HeadSpec", "Highway", "make_head"]
