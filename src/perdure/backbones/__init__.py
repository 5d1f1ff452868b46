"""Networks that read pictures and are trained along with a head, and the pictures' augmentation.

Rows stay flat everywhere else, as (height, width, channels), so methods need not know of pictures.
"""

from perdure.backbones.augmentation import augmented
from perdure.backbones.modules import BACKBONES, Backbone, as_it_asks, make_backbone

__all__ = ["BACKBONES", "Backbone", "as_it_asks", "augmented", "make_backbone"]
