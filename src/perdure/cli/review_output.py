"""How the commands that judge a model or its data word their results."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.cli.teaching_output import CLASSES_NAMED, counted, show, with_counts
from perdure.cli.terminal import print_table, say

if TYPE_CHECKING:
    from perdure.analysis.audit import Audit
    from perdure.analysis.calibrate import CalibrationReport
    from perdure.analysis.compare import Comparison
    from perdure.analysis.evaluate import ClassFigures, Evaluation

CUTS_SHOWN = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
BROKEN_SHOWN = 10
_ROW_CHARACTERS = 80
_UNDER_THRESHOLDS = ["Answers right %", "Rows answered %"]


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.1f}"


def _under_thresholds(one: "ClassFigures") -> list[str]:
    return [_percent(one.stored_precision), _percent(one.stored_coverage)]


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
            *_under_thresholds(one) * bool(evaluation.stored_cut),
        )
        for name, one in evaluation.classes.items()
        if one.f1 is not None
    ]
    header = ["Class", "Most often taken for", "Examples", "Recall %", "Precision %", "F1 %"]
    header += _UNDER_THRESHOLDS * bool(evaluation.stored_cut)
    _print_classes(evaluation, header, rows)
    if evaluation.untaught:
        show("\nThese labels are not among the model's classes, and are left out of the figures:")
        apart = [(name, taken_for(name), f"{n:,}") for name, n in evaluation.untaught.items()]
        _print_classes(evaluation, ["Untaught label", *header[1:3]], apart)
    _show_cuts(evaluation)
    show(f"\n{evaluation}")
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
        name = "While the calibration is stale" if evaluation.stale else "The stored thresholds"
        named.append((name, evaluation.stored_cut))
    rows = [(name, _percent(cut.precision), _percent(cut.coverage)) for name, cut in named]
    show("")
    covered = "Recall %" if evaluation.multi_label else "Coverage %"
    print_table(["Least confidence", "Precision %", covered], rows)


def _show_comparison(comparison: "Comparison") -> None:
    from perdure.analysis.answers import as_cell

    show(f"\nAgainst the other model. {comparison}")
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
    stored, cut = report.stored, report.cut
    if report.all_taught:
        show(
            f"Nothing was fitted. On {counted(report.taught, 'taught row')} the calibration error "
            f"is {report.error_before:.3f}."
        )
        return
    if cut:
        held = [(name, one) for name, one in report.classes.items() if one.f1 is not None]
        held.sort(key=lambda pair: (pair[1].stored_precision is None, pair[1].stored_precision))
        rows = [(name, f"{one.examples:,}", *_under_thresholds(one)) for name, one in held]
        print_table(["Class", "Examples", *_UNDER_THRESHOLDS], rows)
        show("")
    untaught = f", {report.untaught:,} of them of untaught classes" * bool(report.untaught)
    show(
        f"Calibrated on {counted(stored.rows, 'row')}{untaught}. Temperature "
        f"{stored.temperature:.2f}; calibration error from {report.error_before:.3f} to "
        f"{report.error_after:.3f}."
        + f" Taught rows left out: {report.taught:,}."
        * bool(report.taught)
    )
    if not cut:
        show("No threshold is stored. --precision SHARE chooses some.")
        return
    needs = [f"a confidence of at least {stored.min_confidence:.4f}"] * (stored.min_confidence > 0)
    needs += [f"a novelty of at most {stored.max_novelty:.4f}"] * (stored.max_novelty < 1)
    show(f"An answer now needs {' and '.join(needs) or 'no threshold'}.")
    show(
        f"On these rows that gives a precision of {_percent(cut.precision)}% and a coverage of "
        f"{_percent(cut.coverage)}%."
        + " They are too few to promise it." * stored.is_estimate
        + " Expect less wherever untaught classes turn up." * (not report.untaught)
    )


def say_audit(audit: "Audit") -> None:
    listed = f" The worst {len(audit):,} are listed." * (len(audit) < audit.examples)
    say(f"{audit.disputed:,} of {counted(audit.examples, 'row')} have a likelier label.{listed}")
    for first, second, overlap in audit.lookalikes[:CLASSES_NAMED]:
        say(f"{first!r} and {second!r} look like one thing (overlap {overlap:.0%}).")
    if len(audit.lookalikes) > CLASSES_NAMED:
        say(f"So do {counted(len(audit.lookalikes) - CLASSES_NAMED, 'more pair')}.")
