import csv
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from research.samples import blob_dataset, save_npz

SMALL = "--data digits --tasks 2 --examples 30 --seeds 2 --hidden 8 --jobs 1"


def summary(folder="results"):
    return list(csv.DictReader(Path(folder, "summary.csv").read_text().splitlines()))


def test_help_does_not_import_pytorch():
    arguments = [sys.executable, "-X", "importtime", "-m", "perdure", "--help"]
    answer = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "reproduce" in answer.stdout
    assert "typer" in answer.stderr
    assert "torch" not in answer.stderr


def test_run_sweeps_the_product_and_pairs_like_with_like(command):
    ran = command(
        "run rotated", SMALL, "--head mlp --head hcn --method er --method hat --lr 0.01 --lr 0.1"
    )
    rows = summary()
    assert ran.status == 0
    assert len(rows) == 8
    assert Path("results/task1.png").read_bytes().startswith(b"\x89PNG")
    by_setting = {(row["head"], row["method"], row["lr"]): row for row in rows}
    for (head, method, lr), row in by_setting.items():
        assert f"{float(row['acc']):.1f} ± {float(row['acc_ci']):.1f}" in ran.out
        assert (row["protocol"], row["task_id"]) == ("domain", str(method == "hat"))
        if head == "hcn":
            lead = float(row["acc"]) - float(by_setting["mlp", method, lr]["acc"])
            assert float(row["acc_diff"]) == pytest.approx(lead, abs=1e-4)


def test_a_toml_file_as_windows_saves_it_equals_the_flags(command):
    Path("study").mkdir()
    save_npz(blob_dataset(), "study/blobs.npz")
    keys = 'scenario = "split"\ndata = "blobs.npz"\nhead = "res"\nclasses-per-task = 3\nseeds = 9'
    Path("study/one.toml").write_text(keys, encoding="utf-8-sig", newline="\r\n")
    command("run study/one.toml --seeds 2 --jobs 1 --out a")
    command("run split --data study/blobs.npz --head res --classes-per-task 3 --seeds 2 --jobs 1")
    assert summary("a") == summary()


def test_the_table_prints_where_the_output_is_ascii(command, monkeypatch):
    printed = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed, "ascii", write_through=True))
    assert command("run permuted", SMALL, "--head mlp").status == 0
    assert f"{float(summary()[0]['acc']):.1f}".encode() in printed.getvalue()


def test_a_diverged_run_shows_in_the_table_and_the_exit_status(command):
    ran = command("run permuted", SMALL, "--head mlp --lr 0.01 --lr 1e12")
    assert ran.status == 1
    assert "2 of 2" in ran.out
    assert "diverged" in ran.err
    assert [(row["diverged"], row["acc"] == "") for row in summary()] == [("0", False), ("2", True)]
    assert command("report results").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run permutd --data digits", "permuted, rotated, split"),
        ("run permuted", "needs its data"),
        ("run permuted --data mnsit", "Did you mean 'mnist'"),
        ("run permuted --data digits --head mlp --head hnc", "mlp, res, hcn"),
        ("run permuted --data digits --method ecw", "naive, ewc, er, gem, hat, joint"),
        ("run split --data digits --protocol class --method naive --method hat", "withholds"),
        ("run permuted --data digits --method naive --method hat:layers=3", "only 2"),
        ("run permuted --data digits --seeds 0", "at least 1"),
        ("run permuted --data digits --lr nan", "above zero"),
        ("run permuted --data digits --jobs 0", "at least 1"),
        ("run permuted --data digits --device gpu", "auto, cpu, cuda"),
        ("run permuted --data digits --baseline res", "Unknown baseline"),
        ("run permuted --data digits --out key.toml", "is a file"),
        ("run key.toml", "Did you mean 'seeds'"),
        ("run type.toml", "Expected `int`, got `str`"),
        ("run broken.toml", "line 1"),
        ("reproduce table1", "paper2-table1"),
        ("reproduce --data some/folder", "--data mnist="),
        ("reproduce --data mnsit=digits", "Did you mean 'mnist'"),
        ("reproduce --data mnist=nowhere", "neither a known name nor a path"),
        ("report .", "no finished results"),
    ],
)
def test_a_mistake_is_explained_before_any_training(command, arguments, message):
    start = 'scenario = "split"\ndata = "digits"\n'
    for name, text in (
        ("key", f"{start}seed = 3"),
        ("type", f'{start}seeds = "3"'),
        ("broken", "="),
    ):
        Path(f"{name}.toml").write_text(text)
    ran = command(arguments)
    assert (ran.status, ran.out) == (1, "")
    assert message in ran.err
    assert not list(Path().glob("*/runs/*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_refused(command):
    assert command("run permuted", SMALL, "--device auto").status == 0
    assert "--device cpu" in command("run permuted", SMALL, "--device cuda").err


def test_a_method_beside_its_study_is_found_reused_and_run_again_once_edited(command):
    Path("study").mkdir()
    Path("study/one.toml").write_text('scenario = "split"\nhead = "mlp"\nmethod = "scaled:Mine"')
    code = "import perdure\nclass Mine(perdure.Method):\n  def loss(_, n, b): return n.loss(b) * 1"
    figures = []
    for text in (code, code, code + "e-9"):
        Path("study/scaled.py").write_text(text)
        sys.modules.pop("scaled", None)
        assert command("run study/one.toml", SMALL).status == 0
        figures.append((len(list(Path("results/runs").iterdir())), summary()[0]["acc"]))
    assert figures[0] == figures[1]
    assert figures[2][0] == 2
    assert figures[2][1] != figures[0][1]


def test_a_divergence_names_the_setting_and_what_to_lower(command):
    ran = command("run permuted", SMALL, "--head mlp --method naive --method ewc:strength=1e30")
    assert ran.status == 1
    assert "mlp, ewc:strength=1e+30, lr 0.01 diverged for 2 of 2 seeds" in ran.err
    assert "or a change of strength (1e+30)" in ran.err
