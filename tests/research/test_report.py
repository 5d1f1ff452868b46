import base64
import csv
from html.parser import HTMLParser

import numpy as np
import pytest

import perdure
from perdure.bench.papers.claims import claims_table
from perdure.bench.report.summary import Row
from research.samples import blob_dataset

AWKWARD = r"=<b>$\frac{a_1|100%$&"


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("results"), blob_dataset(name=AWKWARD)
    experiment = perdure.Experiment(
        "permuted", data=data, tasks=3, seeds=3, hidden=8, evaluate="all"
    )
    results = perdure.run(experiment, folder, jobs=1)
    return folder, results, Parsed(perdure.write_report(folder).read_text())


def test_the_page_holds_its_figures_and_refers_to_nothing_else(reported):
    folder, _, page = reported
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    inside = {base64.b64decode(one.removeprefix("data:image/png;base64,")) for one in sources}
    assert inside == {path.read_bytes() for path in folder.glob("figures/*.png")}
    assert len(inside) == len(list(folder.glob("figures/*.pdf"))) == 5
    assert not {tag for tag, _ in page.tags} & {"script", "link"}


def test_every_format_shows_the_results_figures(reported):
    folder, (mlp, hcn, _), page = reported
    for figure in (f"{hcn.interval()}", f"{hcn.interval('fwt')}", f"{hcn.lead_over(mlp):+.1f}"):
        assert figure in page.texts
        assert f"| {figure} |" in (folder / "tables.md").read_text().replace("**", "")
        latex = (folder / "appendix.tex").read_text()
        assert figure.replace("±", r"$\pm$").replace("-", "$-$") in latex


def test_a_users_text_stays_text(reported):
    folder, _, page = reported
    assert f"Permuted {AWKWARD}" in page.texts
    assert "b" not in {tag for tag, _ in page.tags}
    assert r"=\<b\>\$\\frac{a\_1\|100%\$\&" in (folder / "tables.md").read_text()
    assert r"\$\textbackslash{}frac\{a\_1\textbar{}100\%\$\&" in (folder / "tables.tex").read_text()
    first = next(csv.DictReader((folder / "summary.csv").read_text().splitlines()))
    assert first["data"] == f"'{AWKWARD}"


@pytest.mark.parametrize(
    ("leads", "verdict"),
    [
        ([[2, 2.1, 1.9], [1, 1.1, 1]], "holds"),
        ([[2, 2.1, 1.9], [5, -1, 2]], "holds in part"),
        ([[-2, -2.1, -1.9], [5, -1, 2]], "does not hold"),
    ],
)
def test_a_verdict_follows_the_paired_intervals(leads, verdict):
    base, rows = np.array([40.0, 60, 80]), []
    for benchmark, lead in zip(("CIFAR-100", "CUB-200"), leads, strict=True):
        for head, acc in (("hcn", base), ("mhc:0.1", base + lead)):
            rows.append(Row("paper2-table1", benchmark, head, "naive", (0, 1, 2), {"acc": acc}))
    ((_, claim, found, _),) = claims_table(rows).rows
    assert (claim, found) == ("Masking the gate improves on HCN", verdict)
