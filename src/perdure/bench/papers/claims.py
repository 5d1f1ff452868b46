"""The papers' claims, each judged by one rule from paired differences."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

import numpy as np

from perdure.bench.metrics import Interval
from perdure.bench.papers.presets import read_packaged
from perdure.bench.report.markup import PrintedTable
from perdure.bench.report.summary import Row
from perdure.bench.report.tables import METRIC_TITLES, number_format

RULE = (
    "A comparison supports a claim if its 95% paired interval lies wholly on the claimed side of "
    "zero, or, for a claim of likeness, if its mean is within the stated margin. A claim holds if "
    "all of its comparisons support it, and in part if some do."
)


@dataclass(frozen=True)
class Claim:
    """That the first of each of `pairs` is `above`, `below` or `near` the second.

    Attributes:
        sections: a pattern for the presets whose rows count.
        pairs: two heads, compared under each of `methods`. `mlp/ewc` fixes a side's method, and
            `mhc:BEST` is the share that paper 2 chose for the data.
        margin: how near is `near`.
    """

    paper: int
    text: str
    sections: str
    pairs: list[list[str]]
    methods: Sequence[str] = ("naive",)
    metrics: Sequence[str] = ("acc",)
    expect: str = "above"
    margin: float = 0.0

    def comparisons(self, rows: Sequence[Row]) -> Iterator[tuple[str, str, Interval]]:
        """Each one that the rows allow, as its benchmark, its metric and the paired difference."""
        found: dict[str, dict[tuple[str, str], Row]] = {}
        for row in rows:
            if fnmatch(row.section, self.sections):
                method = row.method_name or "naive"
                found.setdefault(row.benchmark, {})[row.head, method] = row
        for benchmark, by_name in found.items():
            best = "mhc:0.7" if "MNIST" in benchmark else "mhc:0.1"
            for pair in self.pairs:
                for method in self.methods:
                    sides = (name.replace("mhc:BEST", best).partition("/") for name in pair)
                    one, other = (by_name.get((head, own or method)) for head, _, own in sides)
                    if one and other:
                        for metric in self.metrics:
                            yield benchmark, metric, one.lead_over(other, metric)

    def is_supported_by(self, lead: Interval) -> bool:
        if self.expect == "near":
            return abs(lead.mean) <= self.margin
        return (lead.mean if self.expect == "above" else -lead.mean) > lead.half_width


def claims() -> list[Claim]:
    return [Claim(**entry) for entry in tomllib.loads(read_packaged("claims.toml"))["claims"]]


def claims_table(rows: Sequence[Row]) -> PrintedTable | None:
    """A verdict on each claim that the rows can test, or None if they test none."""
    lines = []
    for claim in claims():
        leads: dict[tuple[str, str], list[Interval]] = {}
        for benchmark, metric, lead in claim.comparisons(rows):
            if not np.isnan(lead.half_width):
                data = "" if benchmark.startswith("Paper") else benchmark.partition(",")[0]
                leads.setdefault((data, metric), []).append(lead)
        if support := [claim.is_supported_by(one) for alike in leads.values() for one in alike]:
            verdict = (
                "holds" if all(support) else "holds in part" if any(support) else "does not hold"
            )
            evidence = "; ".join(_evidence(claim, *key, alike) for key, alike in leads.items())
            lines.append([str(claim.paper), claim.text, verdict, evidence])
    header = ["Paper", "Claim", "Verdict", "Paired differences (and how many support it)"]
    return PrintedTable(header, lines, len(header), RULE) if lines else None


def _evidence(claim: Claim, data: str, metric: str, leads: Sequence[Interval]) -> str:
    spec = f"+{number_format(metric)}"
    means = [lead.mean for lead in leads]
    shown = ", ".join(f"{lead:{spec}}" for lead in leads)
    if len(leads) > 2:
        shown = f"{min(means):{spec}} to {max(means):{spec}}"
    support = f"({sum(map(claim.is_supported_by, leads))} of {len(leads)})"
    return f"{data} {METRIC_TITLES[metric]} {shown} {support}".strip()
