"""The earlier versions of a model: `MODEL.previous`, and a few older ones in `MODEL.history`."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path

from perdure.core.state import HistoryEntry
from perdure.errors import PerdureError
from perdure.storage import beside, copy_access, duplicate, previous_version
from perdure.store import model_file

MOST_BYTES = 1_000_000_000
LATEST = 10
_HOUR, _DAY = 3_600, 86_400
_SPACING = ((_DAY, 30 * _DAY), (_HOUR, _DAY), (30 * _DAY, 360 * _DAY))
"""One version of each period is kept, up to an age. Under the cap on bytes, earlier rows win."""


@dataclass(frozen=True)
class Version:
    """One version of a model file.

    Attributes:
        number, time, source: those of its last change.
        changes: each one since the version that is listed before it.
    """

    number: int
    time: str
    source: str
    changes: Sequence[HistoryEntry]


def _folder(model: Path) -> Path:
    return beside(model, "history")


def _numbered(model: Path) -> list[tuple[int, int, Path]]:
    """Each older version's number, time of change and file, oldest first."""
    files = _folder(model).glob(f"{'[0-9]' * 9}-*.perdure")
    return sorted((int(file.name[:9]), file.stat().st_mtime_ns, file) for file in files)


def histories(model: Path) -> dict[Path, tuple[HistoryEntry, ...]]:
    """Of each kept version that can be read, oldest first."""
    found = {}
    for path in [*(file for _, _, file in _numbered(model)), previous_version(model)]:
        with suppress(PerdureError), model_file.opened(path) as file:
            found[path] = file.history
    return found


def highest(model: Path) -> int:
    """The highest number that a kept version has."""
    numbers = [number for number, _, _ in _numbered(model)]
    with suppress(PerdureError), model_file.opened(previous_version(model)) as file:
        numbers.append(file.version)
    return max(numbers, default=0)


def keep(model: Path, version: Path) -> None:
    """Add a file that is about to be replaced to the older versions."""
    if not version.is_file():
        return
    name = f"damaged-{version.stat().st_mtime_ns}"
    with suppress(PerdureError), model_file.opened(version) as file:
        name = f"{file.version:09}-{file.checksum[:8]}"
    if not (folder := _folder(model)).is_dir():
        folder.mkdir()
        copy_access(model, folder)
    if not (kept := folder / f"{name}.perdure").exists():
        duplicate(version, kept)


def make_previous(model: Path) -> None:
    """Let the model file as it is now be the previous version too."""
    previous_version(model).unlink(missing_ok=True)
    duplicate(model.resolve(), previous_version(model))


def most_bytes() -> int:
    given = os.environ.get("PERDURE_HISTORY_BYTES") or str(MOST_BYTES)
    if not given.isdecimal():
        raise PerdureError(f"PERDURE_HISTORY_BYTES must be a number of bytes, not {given!r}.")
    return int(given)


def thin(model: Path) -> None:
    """Remove older versions until those that are left are spaced by their age, and fit the cap."""
    newest = [(file, changed / 1e9) for _, changed, file in reversed(_numbered(model))]
    wanted = [file for file, _ in newest[:3]]
    for period, most_age in _SPACING:
        young = [(file, saved) for file, saved in newest if time.time() - saved < most_age]
        wanted += reversed({saved // period: file for file, saved in reversed(young)}.values())
    room, kept = most_bytes(), set()
    for file in dict.fromkeys([*wanted, *(file for file, _ in newest[:LATEST])]):
        if (room := room - file.stat().st_size) >= 0:
            kept.add(file)
    for file in {file for file, _ in newest} - kept:
        with suppress(OSError):  # The change itself is done, and the next one tries again.
            file.unlink()


def erase(model: Path) -> None:
    for file in (*_folder(model).glob("*.perdure"), previous_version(model)):
        file.unlink(missing_ok=True)
    with suppress(OSError):
        _folder(model).rmdir()


def chosen(listed: Sequence[Version], to: int | str) -> Version:
    """The version with the number `to`, or the one that was current at the time `to`."""
    if str(to).isdecimal():
        found = [one for one in listed if one.number == int(to)]
    else:
        until = moment(str(to), is_end=True)
        found = sorted((x for x in listed if moment(x.time) <= until), key=lambda x: moment(x.time))
    if not found:
        raise PerdureError(f"No kept version fits {to}. `perdure history` lists them.")
    if found[-1] is listed[-1]:
        raise PerdureError(f"The model is at version {found[-1].number} already.")
    return found[-1]


def moment(text: str, is_end: bool = False) -> datetime:
    """A time in ISO 8601, local unless it says otherwise. `is_end` takes a bare date's end."""
    try:
        read = datetime.fromisoformat(text).astimezone()
    except (OverflowError, ValueError):
        raise PerdureError(
            f"{text!r} is no time. Write it as 2026-03-31 or as 2026-03-31T14:30."
        ) from None
    with suppress(ValueError):
        date.fromisoformat(text)
        read += timedelta(days=1, microseconds=-1) * is_end
    return read
