"""How a run's rows join the table that a folder already has for its stream."""

import warnings
from dataclasses import replace
from itertools import count
from typing import Any

from perdure.bench.results import Group, ResultFolder, Section, stream_of
from perdure.errors import PerdureError, PerdureWarning


def add_to_table(folder: ResultFolder, group: Group) -> Section:
    """Save `group` in the section of its stream, in place of the rows that it supersedes.

    Those are the same settings, also under code that has been edited since, and earlier winners of
    the same search. The caller holds the folder's lock.
    """
    family = "search" if group.is_search else "run"
    described = [result.settings for result in folder.results(group)]
    superseded = [_without_code(one) for one in described]
    sections = [one for one in folder.sections() if one.name.partition("-")[0] == family]
    home = None
    for section in sections:
        earlier = _stored_settings(folder, section)
        kept = set(earlier)
        if not home and all(stream_of(one) == stream_of(described[0]) for one in earlier.values()):
            kept -= {key for key, one in earlier.items() if _without_code(one) in superseded}
            for old in section.groups:
                kept -= {key for key, asked in old.asked.items() if asked in group.asked.values()}
            home = _with_only(section, kept)
        elif (whole := _with_only(section, kept)) != section:
            folder.save_section(whole)
    names = (family if n == 1 else f"{family}-{n}" for n in count(1))
    name = home.name if home else next(n for n in names if all(n != s.name for s in sections))
    groups = [replace(old, title=group.title) for old in home.groups] if home else []
    section = Section(name, group.title, [*groups, group])
    folder.save_section(section)
    return section


def _stored_settings(folder: ResultFolder, section: Section) -> dict[str, dict[str, Any]]:
    """By key. A row whose files are gone or damaged is left out, so that it blocks no other."""
    found = {}
    for group in section.groups:
        for key in group.keys:
            try:
                found[key] = folder.result(key, group.seeds).settings
            except PerdureError as error:
                message = f"A row of {section.title} is left out of its table. {error}"
                warnings.warn(message, PerdureWarning, stacklevel=1)
    return found


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = settings | {"data": None, "code": None}
    # Format 1 kept the hash of a user's code in these two places.
    if not isinstance(plain.get("head_settings"), dict):
        plain["head_settings"] = None
    return plain | {"method_settings": plain.get("method_settings", {}) | {"(code)": None}}


def _with_only(section: Section, kept: set[str]) -> Section:
    groups = []
    for group in section.groups:
        gone = tuple(f"{asked}: " for key, asked in group.asked.items() if key not in kept)
        notes = [note for note in group.notes if not note.startswith(gone)]
        if keys := [key for key in group.keys if key in kept]:
            groups.append(replace(group, keys=keys, notes=notes))
    return replace(section, groups=groups)
