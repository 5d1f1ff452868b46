"""Moved to `perdure.learners.neural.modules`."""

from perdure.learners.neural.modules import OwnModule, build_module

__all__ = ["OwnModule", "build_module"]
