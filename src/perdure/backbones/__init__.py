"""Networks that read pictures under a head, and the pictures' augmentation.

Rows stay flat everywhere else, as (height, width, channels), so methods need not know of pictures.
"""

from perdure.backbones.augmentation import augmented
from perdure.backbones.library import is_pretrained, published
from perdure.backbones.modules import Backbone, as_it_asks, make_backbone

__all__ = ["Backbone", "as_it_asks", "augmented", "is_pretrained", "make_backbone", "published"]
