import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from perdure.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def perdure(capsys, monkeypatch, tmp_path):
    """Run a command in this process. It must succeed, or else say `refused` and change nothing."""
    monkeypatch.chdir(tmp_path)

    def contents():
        files = [path for path in tmp_path.iterdir() if path.is_file() and path.suffix != ".lock"]
        return {path: path.read_bytes() for path in files}

    def run(*arguments, refused=None):
        before = contents() if refused else None
        monkeypatch.setattr(sys, "argv", ["perdure", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            main()
        outcome = Outcome(ended.value.code or 0, *capsys.readouterr())
        assert outcome.status == (1 if refused else 0), outcome.err
        if refused:
            assert refused in outcome.err
            assert contents() == before
        return outcome

    return run


@pytest.fixture(scope="session")
def processes():
    """Run commands at once, each in a process of its own, and give (status, output) for each."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    script = [sys.executable, Path(__file__).with_name("forking.py")]
    with subprocess.Popen(
        script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def run(*commands, **signalling):
            request = {"commands": [[*map(str, words)] for words in commands], **signalling}
            print(json.dumps(request, default=str), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run
