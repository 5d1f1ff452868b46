"""The docs' examples run, their links lead somewhere, and the ledger matches its data."""

import doctest
import pkgutil
import re
import runpy
import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest

import perdure
from perdure.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")


def blocks(page, language):
    pattern = rf"(<!-- not run -->\n)?```{language}\n(.*?)```"
    found = re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)
    return [code for is_skipped, code in found if not is_skipped]


def perdure_command(line, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # The other cores are running tests too.
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0, line


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    runpy.run_path("example.py", run_name="example")  # The examples have their own asserts.


def test_the_readmes_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    lines = [line for block in blocks(PAGES[0], "sh") for line in block.splitlines()]
    for line in lines:
        if line.startswith("perdure "):
            perdure_command(line, monkeypatch)
    out = capsys.readouterr().out
    assert "Paired lead over mlp" in out
    assert re.search(r"exact +5( +(9\d|100)\.\d){5}", out), "The demo's old digits survive."
    assert re.findall(r",(apple|melon|cherry|banana),", out) == ["apple", "banana", "cherry"]
    assert (tmp_path / "perdure-demo" / "task1.png").exists()


def test_the_study_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "tutorials" / "study.md"
    Path("heavy.py").write_text(*blocks(page, "python"))
    for line in "".join(blocks(page, "sh")).splitlines():
        perdure_command(line, monkeypatch)
    assert re.search(r"mlp +0 +(1[89]|2[0-4])\.\d ±", capsys.readouterr().out)
    assert "Equal weight" in "".join(file.read_text() for file in Path("results").rglob("*.tex"))


def test_the_example_study_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (study,) = blocks(ROOT / "docs" / "reference" / "experiments.md", "toml")
    Path("study.toml").write_text(study)
    perdure_command("perdure run study.toml --seeds 1", monkeypatch)
    assert len(Path("results/summary.csv").read_text().splitlines()) == 1 + 2 * 3 * 2 + 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_is_current_and_covers_what_hooks_receive():
    script = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))
    text = script["PAGE"].read_text(encoding="utf-8")
    assert script["reference"]() == text, "Run `make reference`."
    assert all(f"### {name}\n" in text for name in ("Network", "Batch", "Task", "Factored"))


def test_the_docstrings_examples_run():
    names = [one.name for one in pkgutil.walk_packages(perdure.__path__, "perdure.")]
    results = [doctest.testmod(import_module(name)) for name in names if "__main__" not in name]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10


def test_the_ledger_is_current_and_has_every_published_row():
    script = runpy.run_path(str(ROOT / "docs" / "measured" / "write_ledger.py"))
    published = ""
    for page in (script["LEDGER"], script["SPLIT_TABLES"]):
        text = page.read_text(encoding="utf-8")
        assert script["ledger"](page) == text
        published += text.partition("<!-- generated: published -->")[2].partition("<!-- end -->")[0]
    assert len(re.findall(r"^\| \d+ \|.*±", published, re.MULTILINE)) == 225
    rows = script["read_summary"](script["HERE"] / "summary.csv")
    assert [row.section for row in rows if row.is_outdated] == []
