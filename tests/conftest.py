import json
from dataclasses import dataclass

import pytest
from hypothesis import settings

from tsvr_cli.cli.main import run_command

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda constant: pytest.fail(f"{constant} is not strict JSON"))


@pytest.fixture
def tsvr(capfd, tmp_path, monkeypatch):
    """Return a function that runs the command in this process, in an empty directory, and asserts its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_tsvr(*arguments, status=0):
        result = CommandResult(run_command([str(argument) for argument in arguments]), *capfd.readouterr())
        assert result.status == status, result.err
        assert "unexpected" not in result.err
        return result

    return run_tsvr
