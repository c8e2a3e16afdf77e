import io
import sys
from typing import NamedTuple

import pytest
import typer

from sametoken.entrypoints import cli


class Result(NamedTuple):
    code: int
    out: str
    err: str


def subcommands():
    return typer.main.get_command(cli.app).commands


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sametoken", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Result(stop.value.code, *capsys.readouterr())

    return run
