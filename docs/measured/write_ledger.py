"""Fill in the tables of reproduction.md from the CSV files beside this script.

    python docs/measured/write_ledger.py [FOLDER ...]

The presets that `perdure reproduce` ran into a FOLDER first replace their rows in those files.
"""

import csv
import re
import sys
from dataclasses import replace
from pathlib import Path

from perdure.bench.papers.claims import claims_table
from perdure.bench.papers.presets import presets, read_packaged
from perdure.bench.report.markup import PrintedTable
from perdure.bench.report.summary import Row, by_benchmark, paired, read_summary
from perdure.bench.report.tables import METRIC_TITLES, main_metric, size_text, table_of

HERE = Path(__file__).parent
LEDGER = HERE.parent / "reference" / "reproduction.md"
SPLIT_TABLES = HERE / "split-tables.md"
GENERATED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def published_tables(rows: list[Row], on_own_data: bool) -> str:
    """published.csv's rows for Permuted MNIST, or its others. An unmeasured one is a KeyError."""
    titles = {
        (preset.name, part.benchmark, str(part.keys.get("classes_per_task", "")), name): part.title
        for preset in presets().values()
        for part in preset.parts()
        for name in (method.partition(":")[0] for method in part.keys.get("methods", ["naive"]))
    }
    measured = {(r.section, r.benchmark, r.method.partition(":")[0], r.head): r for r in rows}
    tables: dict[tuple[str, str], list[list[str]]] = {}
    for line in csv.DictReader(read_packaged("published.csv").splitlines()):
        if (line["benchmark"] == "perm-mnist") != on_own_data:
            continue
        section = f"paper{line['paper']}-table{line['table']}"
        title = titles[section, line["benchmark"], line["classes_per_task"], line["method"]]
        row = measured[section, title, line["method"], line["head"]]
        other = "bwt" if line["paper"] == "1" else "fa1"
        gap = row.interval("acc").mean - float(line["acc"])
        names = [line["table"], row.method, row.head, str(len(row.seeds))]
        figures = [f"{row.interval('acc')}", line["acc"], f"{gap:+.1f}"]
        figures += [f"{row.interval(other)}", line[other]]
        tables.setdefault((line["paper"], title), []).append(names + figures)
    parts = []
    for (paper, title), cells in tables.items():
        header = ["Table", "Method", "Head", "Seeds", "ACC", "Published", "Gap"]
        header += ["BWT" if paper == "1" else "FA1", "Published"]
        parts.append(f"### Paper {paper}: {title}\n\n{PrintedTable(header, cells, 3).markdown()}")
    return "\n".join(parts)


def study_table(rows: list[Row], section: str) -> str:
    """One table for all of a preset's benchmarks, with each row paired within its own."""
    lines = []
    for benchmark, alike in by_benchmark(row for row in rows if row.section == section).items():
        if benchmark.endswith("the search"):
            continue
        metric = main_metric(alike)
        for row in paired(alike):
            other = row.baseline
            line = {"Benchmark": benchmark, "Head": row.head, "Method": row.method}
            line |= {"Backbone": row.about["adapt"] or "", "Kept": row.kept}
            line["Rate"] = f"{row.about['lr']:g}" if row.about["lr"] else ""
            line |= {"Seeds": f"{len(row.seeds)}", METRIC_TITLES[metric]: f"{row.interval(metric)}"}
            line["Paired lead"] = f"{row.lead_over(other, metric):+.1f}" if other else ""
            line["Published"] = str(row.published.get("acc", ""))
            for name in ("dead_units", "effective_rank", "weight_norm"):
                line[METRIC_TITLES[name]] = f"{row.interval(name)}"
            lines.append(line | {"State": size_text(row.about["state_bytes"])})
    header = [name for name in lines[0] if len({one[name] for one in lines}) > 1 or name == "Seeds"]
    words = sum(name in ("Benchmark", "Head", "Method", "Backbone") for name in header)
    return PrintedTable(
        header, [[line[name] for name in header] for line in lines], words
    ).markdown()


def hsu_table(rows: list[Row]) -> str:
    """A line for each method, and a pair of columns for each protocol."""
    measured = {(r.benchmark, r.published["acc"]): r for r in rows if r.section == "hsu-2018"}
    lines: dict[tuple[str, str], list[str]] = {}
    for part in presets()["hsu-2018"].parts():
        method = re.sub(
            r"(strength|replay|policy|average|fisher)=[^,]*,?", "", part.keys["methods"][0]
        )
        theirs = part.published["acc"]
        acc = measured[part.title, theirs].interval("acc")
        is_near = abs(acc.mean - theirs) <= max(2, 2 * (part.deviation or 0))
        ours = f"{acc}" + " †" * (not is_near)
        cells = lines.setdefault((method.rstrip(":,"), part.keys["optimizer"]), [])
        cells += [ours, f"{theirs:.1f} ± {part.deviation:.1f}"]
    header = ["Method", "Optimiser", "Task", "Theirs", "Domain", "Theirs", "Class", "Theirs"]
    return PrintedTable(header, [[*names, *cells] for names, cells in lines.items()], 2).markdown()


def ledger(page: Path = LEDGER) -> str:
    rows = read_summary(HERE / "summary.csv")
    traces = read_summary(HERE / "diagnostics.csv")

    def content(name: str) -> str:
        if name == "claims":
            return (claims_table(rows + traces) or PrintedTable([], [], 0)).markdown()
        if name == "published":
            return published_tables(rows, on_own_data=page == LEDGER)
        if name == "hsu-2018":
            return hsu_table(rows)
        if name in ("switch", "drift"):
            own = {row.head: row for row in traces if presets()[row.section].figure == name}
            return replace(table_of(list(own.values())), caption="").markdown()
        return study_table(rows, name)

    text = page.read_text(encoding="utf-8")
    return GENERATED.sub(lambda found: f"{found[1]}\n{content(found[2])}\n{found[3]}", text)


def renew(kept: Path, measured: Path) -> None:
    with kept.open(encoding="utf-8") as old, measured.open(encoding="utf-8") as new:
        earlier, rows = list(csv.DictReader(old)), list(csv.DictReader(new))
    rerun, order = {row["section"] for row in rows}, list(presets())
    rows += [row for row in earlier if row["section"] not in rerun]
    rows.sort(key=lambda row: order.index(row["section"]))
    columns = dict.fromkeys(name for row in earlier + rows for name in row)
    with kept.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        for name in ("summary.csv", "diagnostics.csv"):
            if (folder / name).exists():
                renew(HERE / name, folder / name)
    for page in (LEDGER, SPLIT_TABLES):
        page.write_text(ledger(page), encoding="utf-8")
