"""One spelling for a label, whichever format it came from."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.limits import MAX_LABEL_CHARACTERS
from perdure.inputs.notices import Notices


def label_text(label: object, where: str = "A row") -> str:
    """A label as text: 7, 7.0 and " 7" all give "7", while "007", "NA" and "None" stay as they are.

    Raises:
        PerdureError: for a blank or overlong label. The message starts with `where`.
    """
    if isinstance(label, np.floating):
        label = float(str(label))  # The float32 nearest to 0.1 is "0.1", not "0.10000000149".
    elif isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float):
        label = None if math.isnan(label) else int(label) if label.is_integer() else label
    elif isinstance(label, bytes):
        try:
            label = label.decode()
        except UnicodeDecodeError:
            raise PerdureError(f"{where} has a label that is not UTF-8 text.") from None
    if not isinstance(label, str | int | float | None):
        raise PerdureError(f"{where} has a {type(label).__name__} as its label. Use text.")
    text = "" if label is None else unicodedata.normalize("NFC", str(label)).strip("\0").strip()
    if not text:
        raise PerdureError(f"{where} has no label. Fill it in, or remove the row.")
    if len(text) > MAX_LABEL_CHARACTERS:
        raise PerdureError(
            f"{where} has a label of {len(text):,} characters, and the limit is "
            f"{MAX_LABEL_CHARACTERS:,}. Check that --label names the right column."
        )
    try:
        text.encode()
    except UnicodeEncodeError:  # A folder's name can hold any bytes.
        raise PerdureError(f"{where} has a label that is not UTF-8 text.") from None
    return text


def without_half_characters(text: str) -> str:
    """JSON that was cut in the middle of an emoji holds half of it, which UTF-8 cannot write."""
    return text.encode(errors="ignore").decode()


def warn_of_lookalikes(labels: Iterable[str], classes: Sequence[str] = ()) -> None:
    """Point out labels that stay apart although they may be one class, like `Cat` and `cat`."""
    spellings = {_loosely(name): name for name in classes}
    notices = Notices()
    for label in sorted(set(labels).difference(classes)):
        first = spellings.setdefault(_loosely(label), label)
        if first != label:
            notices.add(
                "Labels that look alike but count as different classes", f"{first!r} and {label!r}"
            )
    notices.warn()


def _loosely(label: str) -> str:
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label).casefold()))
    return re.sub(r"[\s_'’]|(?<=[^\W\d])[-–—](?=[^\W\d])|\.0*$", "", visible)
