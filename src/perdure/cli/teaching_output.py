"""How the teaching commands word their results."""

import io
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.filesize import decimal

from perdure.cli.terminal import print_table, printable, say
from perdure.errors import listed

if TYPE_CHECKING:
    from perdure.analysis.report import LessonReport
    from perdure.analysis.summary import Erasure
    from perdure.data.description import InputDescription
    from perdure.model import Model
    from perdure.store.stored import Reverted

CLASSES_NAMED = 12
CONFUSIONS_SHOWN = 5
LESSONS_SHOWN = 20
CHANGES_NAMED = 3


def show(text: str) -> None:
    print(printable(text))


def counted(number: float, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural * (number != 1)}"


class _Terminal(io.StringIO):
    def write(self, text: str) -> int:
        return sys.stdout.write(printable(text))


def csv_stream() -> TextIO:
    """Standard output: harmless on a terminal, and UTF-8 for a file whatever the locale."""
    if sys.stdout.isatty():
        return _Terminal()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    return sys.stdout


def with_counts(counts: Mapping[str, float]) -> str:
    return listed([f"{name} ({count:,})" for name, count in counts.items()], shown=CLASSES_NAMED)


def show_lesson(report: "LessonReport", description: "InputDescription | None") -> None:
    kind = f" of {description}" if description else ""
    if report.examples:
        show(f"Learnt {counted(report.examples, 'example')}{kind}.")
    elif not (report.added or report.pool):
        show("Learnt nothing new.")
    if report.new or report.known or report.relabelled:
        show(f"Rows: {report.new:,} new, {report.known:,} known, {report.relabelled:,} relabelled.")
    if report.pool:
        show(f"Learnt from a pool of {counted(report.pool, 'unlabelled row')}.")
    if report.added:
        show(f"Added {counted(len(report.added), 'class')}: {with_counts(report.added)}.")
    if report.extended:
        known = counted(len(report.extended), "known class")
        show(f"Added to {known}: {with_counts(report.extended)}.")
    if report.confusions:
        show("")
        rows = [(new, old, f"{p:.1%}") for new, old, p in report.confusions[:CONFUSIONS_SHOWN]]
        print_table(["New class", "Most easily confused with", "Mean probability"], rows, names=2)
        show("")
    if report.foreseen:
        right, scored = map(sum, zip(*report.foreseen.values(), strict=True))
        show(f"Beforehand, it got {right:,} of {counted(scored, 'row')} of known classes right.")
    for new, old in list(report.duplicates.items())[:CLASSES_NAMED]:
        show(f"{new!r} is a likely duplicate of {old!r}. If so, `rename --pool` makes them one.")
    if report.check:
        show(f"The check passed. {report.check}")
    if report.unrecognised:
        say(
            "Warning: The model does not recognise the examples just taught of "
            f"{listed([*map(repr, report.unrecognised)])}. They may look like another class, or be "
            "too few."
        )


def show_undo(counts: Mapping[str, float], gone: Sequence[str], erasure: "Erasure | None") -> None:
    if counts:
        show(f"Subtracted {counted(sum(counts.values()), 'example')}: {with_counts(counts)}.")
    else:
        show("These rows had been subtracted already.")
    if gone:
        show(f"No example is left of {listed(gone, shown=CLASSES_NAMED)}.")
    if erasure:
        cached = counted(erasure.cached, "row")
        show(f"Deleted the earlier versions, and wiped {cached} from the feature cache.")
        show("\n- ".join(["What remains:", *erasure.remains]))


def show_history(versions: Sequence[Mapping[str, Any]]) -> None:
    rows = [(str(x["version"]), x["time"], x["source"], _latest(x["changes"])) for x in versions]
    print_table(["Version", "Time", "Source", "Changes"], rows, names=4)


def show_revert(reverted: "Reverted") -> None:
    if changes := reverted.taken_back:
        show(f"Took back {counted(len(changes), 'change')}: {_latest(changes)}.")
    if changes := reverted.brought_back:
        show(f"Brought back {counted(len(changes), 'change')}: {_latest(changes)}.")
    now = reverted.stored.state.version
    if now == reverted.version:
        show(f"Recovered the model as it was at version {now}.")
    else:
        show(f"Version {now} is version {reverted.version} again. Reverting again takes that back.")


def _latest(changes: Sequence[object]) -> str:
    earlier = [f"{len(changes) - CHANGES_NAMED:,} earlier ones"] * (len(changes) > CHANGES_NAMED)
    return "; ".join([*earlier, *map(str, changes[-CHANGES_NAMED:])])


def show_totals(path: Path, model: "Model") -> None:
    show(f"{path} now predicts {counted(len(model.classes), 'class')}.")


def show_info(facts: Mapping[str, Any], description: "InputDescription") -> None:
    settings = [f"{name} {value}" for name, value in facts["settings"].items() if value is not None]
    totals = (len(facts["classes"]), "class"), (facts["examples"], "example")
    lessons = counted(facts["total_lessons"], "lesson")
    show(f"Learner: {', '.join(settings)}")
    show(f"Input:   {description}")
    show(f"Taught:  {', '.join(counted(*total) for total in totals)}, {lessons}")
    if unknown := facts["unknown_examples"]:
        show(f"Unknown: {counted(unknown, 'example')} from before the model kept a record of rows")
    if facts["pool"]:
        show(f"Pool:    {counted(facts['pool'], 'unlabelled row')}")
    show(f"Version: {facts['version']}")
    show(f"Size:    {decimal(facts['file_bytes'])}")
    if fit := facts["calibration"]:
        aim = f" for a precision of {100 * fit['precision']:g}%" if fit["precision"] else ""
        stale = f". It is stale: {fit['stale']}" if fit["stale"] else ""
        show(f"Fitted:  calibrated on {counted(fit['rows'], 'row')}{aim}{stale}")
    show(f"Retains: {facts['retains']}\n")
    rows = [(name, f"{count:,}") for name, count in facts["classes"].items()]
    rows += [(f"{name} (dropped)", f"{count:,}") for name, count in facts["dropped"].items()]
    print_table(["Class", "Examples"], rows)
    _show_latest("lesson", facts["lessons"], facts["total_lessons"])
    _show_latest("subtraction", facts["subtractions"], facts["total_subtractions"])


def _show_latest(noun: str, entries: Sequence[Mapping[str, Any]], total: int) -> None:
    if latest := entries[-LESSONS_SHOWN:]:
        title = noun.capitalize() if len(latest) == total else f"Latest {len(latest)} {noun}s"
        rows = [
            (e["name"], e["source"], e["time"], f"{e['classes']:,}", f"{e['examples']:,}")
            for e in latest
        ]
        show("")
        print_table([title, "Source", "Time", "Classes", "Examples"], rows, names=3)
