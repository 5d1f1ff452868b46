"""How the commands that judge a model or its data word their results."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.cli.teaching_output import CLASSES_NAMED, counted, show, summary_of, with_counts
from perdure.cli.terminal import print_table, say

if TYPE_CHECKING:
    from perdure.analysis.audit import Audit
    from perdure.analysis.calibrating import CalibrationReport
    from perdure.analysis.comparison import Comparison
    from perdure.analysis.evaluation import Evaluation

CUTS_SHOWN = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
BROKEN_SHOWN = 10
_ROW_CHARACTERS = 80


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.1f}"


def show_evaluation(evaluation: "Evaluation") -> None:
    def taken_for(label: str) -> str:
        wrong = {
            name: n for name, n in evaluation.confusion.get(label, {}).items() if name != label
        }
        return with_counts({top: wrong[top] for top in sorted(wrong, key=wrong.__getitem__)[-1:]})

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
    _print_classes(evaluation, header, rows)
    if evaluation.untaught:
        show("\nThese labels are not among the model's classes, and are left out of the figures:")
        apart = [(name, taken_for(name), f"{n:,}") for name, n in evaluation.untaught.items()]
        _print_classes(evaluation, ["Untaught label", *header[1:3]], apart)
    _show_cuts(evaluation)
    examples = counted(evaluation.examples, "example")
    headline = f"Accuracy {evaluation.accuracy:.1%} on {examples}"
    if evaluation.multi_label:
        headline = (
            f"Micro F1 {evaluation.micro_f1:.3f} and macro F1 {evaluation.macro_f1:.3f} on "
            f"{examples}; all labels right in {evaluation.accuracy:.1%}"
        )
    show(
        f"\n{headline}; mean recall {evaluation.balanced_accuracy:.1%}; "
        f"calibration error {evaluation.calibration_error:.3f}."
    )
    if evaluation.against:
        _show_comparison(evaluation.against)


def _print_classes(
    evaluation: "Evaluation", header: Sequence[str], rows: Sequence[Sequence[str]]
) -> None:
    """The second column is what a class was taken for, which several labels in a row lack."""
    if evaluation.multi_label:
        header, *rows = ([line[0], *line[2:]] for line in (header, *rows))
    print_table(header, rows, names=2 - evaluation.multi_label)


def _show_cuts(evaluation: "Evaluation") -> None:
    named = [
        (f"{c.min_confidence:g}", c) for c in evaluation.cuts if c.min_confidence in CUTS_SHOWN
    ]
    if evaluation.multi_label:
        named = named[1:]
    if evaluation.stored_cut:
        named.append(("The stored thresholds", evaluation.stored_cut))
    rows = [(name, _percent(cut.precision), _percent(cut.coverage)) for name, cut in named]
    show("")
    covered = "Recall %" if evaluation.multi_label else "Coverage %"
    print_table(["Least confidence", "Precision %", covered], rows)


def _show_comparison(comparison: "Comparison") -> None:
    from perdure.analysis.sheets import as_cell

    show(f"\nAgainst the other model. {summary_of(comparison)}")
    fixed, broken = Counter(comparison.fixed), Counter(comparison.broken)
    if changed := sorted(fixed | broken, key=lambda c: (fixed[c] - broken[c], -broken[c], c)):
        show("")
        rows = [(name, f"{fixed[name]:,}", f"{broken[name]:,}") for name in changed]
        print_table(["Class", "Fixed", "Broken"], rows)
    if shown := comparison.broken_rows[:BROKEN_SHOWN]:
        show("")
        rows = [(_short(", ".join(r.cells)), as_cell(r.label), as_cell(r.after)) for r in shown]
        title = "Broken row" if len(shown) == len(comparison.broken_rows) else "First broken rows"
        print_table([title, "Label", "Now taken for"], rows, names=3)


def _short(text: str) -> str:
    text, half = " ".join(text.split()), _ROW_CHARACTERS // 2
    return text if len(text) <= _ROW_CHARACTERS else f"{text[:half]}…{text[1 - half :]}"


def show_calibration(report: "CalibrationReport") -> None:
    stored = report.stored
    untaught = f", {report.untaught:,} of them of untaught classes" * bool(report.untaught)
    show(
        f"Calibrated on {counted(stored.rows, 'row')}{untaught}. Temperature "
        f"{stored.temperature:.2f}; calibration error from {report.error_before:.3f} to "
        f"{report.error_after:.3f}."
    )
    if report.cut:
        needs = [f"a confidence of at least {stored.min_confidence:.4f}"] * (
            stored.min_confidence > 0
        )
        needs += [f"a novelty of at most {stored.max_novelty:.4f}"] * (stored.max_novelty < 1)
        show(f"An answer now needs {' and '.join(needs) or 'no threshold'}.")
        show(
            f"On these rows that gives a precision of {_percent(report.cut.precision)}% and a "
            f"coverage of {_percent(report.cut.coverage)}%."
            + " Expect less wherever untaught classes turn up."
            * (not report.untaught)
        )
    else:
        show("No threshold is stored. --precision SHARE chooses some.")


def say_audit(audit: "Audit") -> None:
    listed = f" The worst {len(audit):,} are listed." * (len(audit) < audit.examples)
    say(f"{audit.disputed:,} of {counted(audit.examples, 'row')} have a likelier label.{listed}")
    for first, second, overlap in audit.lookalikes[:CLASSES_NAMED]:
        say(f"{first!r} and {second!r} look like one thing (overlap {overlap:.0%}).")
    if len(audit.lookalikes) > CLASSES_NAMED:
        say(f"So do {counted(len(audit.lookalikes) - CLASSES_NAMED, 'more pair')}.")
