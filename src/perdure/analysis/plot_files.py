"""Where a plot may be saved, and saving it."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from perdure.errors import PerdureError
from perdure.storage import replacing, require_replaceable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".pdf", ".svg")


def check_format(path: Path) -> None:
    """Refuse another ending, and a photograph or a document that has the name already."""
    if path.suffix.lower() not in FORMATS:
        raise PerdureError(f"The plot's name must end in {', '.join(FORMATS)}, unlike {path}.")
    require_replaceable(path, "a plot", lambda old: b"matplotlib.org" in old.read_bytes())


def save_plot(figure: "Figure", path: Path) -> None:
    check_format(path)
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=130, bbox_inches="tight")
