"""Networks, trained by gradient steps."""

from perdure.errors import import_extra

import_extra("torch", "research")
