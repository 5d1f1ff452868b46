import sys
import warnings
from types import SimpleNamespace

import pytest

from perdure.cli import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run `perdure` in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        words = [word for a in arguments for word in (a.split() if isinstance(a, str) else [a])]
        monkeypatch.setattr(sys, "argv", ["perdure", *map(str, words)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    return run
