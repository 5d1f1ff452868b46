"""How the teaching commands word their results."""

import io
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.filesize import decimal

from perdure.cli.terminal import print_table, printable
from perdure.inputs.notices import listed

if TYPE_CHECKING:
    from perdure.inputs.description import InputDescription
    from perdure.model import Model
    from perdure.teaching.evaluation import Evaluation
    from perdure.teaching.report import LessonReport

CLASSES_NAMED = 12
CONFUSIONS_SHOWN = 5
LESSONS_SHOWN = 20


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


def _with_counts(counts: Mapping[str, float]) -> str:
    return listed([f"{name} ({count:,})" for name, count in counts.items()], shown=CLASSES_NAMED)


def show_lesson(report: "LessonReport", description: "InputDescription | None") -> None:
    if not report.examples:
        show("Learnt nothing new.")
        return
    kind = f" of {description}" if description else ""
    show(f"Learnt {counted(report.examples, 'example')}{kind}.")
    if report.added:
        show(f"Added {counted(len(report.added), 'class')}: {_with_counts(report.added)}.")
    if report.extended:
        known = counted(len(report.extended), "known class")
        show(f"Added to {known}: {_with_counts(report.extended)}.")
    if report.confusions:
        show("")
        rows = [(new, old, f"{p:.1%}") for new, old, p in report.confusions[:CONFUSIONS_SHOWN]]
        print_table(["New class", "Most easily confused with", "Mean probability"], rows, names=2)
        show("")


def show_undo(counts: Mapping[str, float], gone: Sequence[str]) -> None:
    show(f"Subtracted {counted(sum(counts.values()), 'example')}: {_with_counts(counts)}.")
    if gone:
        show(f"No example is left of {listed(gone, shown=CLASSES_NAMED)}.")


def show_totals(path: Path, model: "Model") -> None:
    show(f"{path} now predicts {counted(len(model.classes), 'class')}.")


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.1f}"


def show_evaluation(evaluation: "Evaluation") -> None:
    def taken_for(label: str) -> str:
        wrong = {
            name: n for name, n in evaluation.confusion.get(label, {}).items() if name != label
        }
        return _with_counts({top: wrong[top] for top in sorted(wrong, key=wrong.__getitem__)[-1:]})

    rows = [
        (
            name,
            taken_for(name),
            f"{one.examples:,}",
            *map(_percent, (one.recall, one.precision, one.f1)),
        )
        for name, one in evaluation.classes.items()
        if one.f1 is not None
    ]
    header = ["Class", "Most often taken for", "Examples", "Recall %", "Precision %", "F1 %"]
    print_table(header, rows, names=2)
    if evaluation.untaught:
        show("\nThese labels are not among the model's classes, and are left out of the figures:")
        apart = [(name, taken_for(name), f"{n:,}") for name, n in evaluation.untaught.items()]
        print_table(["Untaught label", *header[1:3]], apart, names=2)
    show(
        f"\nAccuracy {evaluation.accuracy:.1%} on {counted(evaluation.examples, 'example')}; "
        f"mean recall {evaluation.balanced_accuracy:.1%}; "
        f"calibration error {evaluation.calibration_error:.3f}."
    )


def show_info(facts: Mapping[str, Any], description: "InputDescription") -> None:
    settings = [f"{name} {value}" for name, value in facts["settings"].items() if value is not None]
    totals = (len(facts["classes"]), "class"), (facts["examples"], "example")
    lessons = counted(facts["total_lessons"], "lesson")
    show(f"Learner: {', '.join(settings)}")
    show(f"Input:   {description}")
    show(f"Taught:  {', '.join(counted(*total) for total in totals)}, {lessons}")
    show(f"Size:    {decimal(facts['file_bytes'])}")
    show(f"Retains: {facts['retains']}\n")
    rows = [(name, f"{count:,}") for name, count in facts["classes"].items()]
    rows += [(f"{name} (dropped)", f"{count:,}") for name, count in facts["dropped"].items()]
    print_table(["Class", "Examples"], rows)
    _show_latest("lesson", facts["lessons"], facts["total_lessons"])
    _show_latest("subtraction", facts["subtractions"], facts["total_subtractions"])


def _show_latest(noun: str, entries: Sequence[Mapping[str, Any]], total: int) -> None:
    if latest := entries[-LESSONS_SHOWN:]:
        title = noun.capitalize() if len(latest) == total else f"Latest {len(latest)} {noun}s"
        rows = [(e["name"], e["time"], f"{e['classes']:,}", f"{e['examples']:,}") for e in latest]
        show("")
        print_table([title, "Time", "Classes", "Examples"], rows, names=2)
