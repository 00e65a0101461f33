"""Tests of the generated shell completion scripts."""

import shlex
import shutil
import subprocess

import pytest
from support import ROOT

from tsvr_cli.cli.app import app


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize("choices", ["nested paper", "csv jsonl", "even rising middle"])
def test_completion_lists_literal_choices(tsvr, shell, choices):
    assert choices in tsvr("completion", shell).out


@pytest.mark.parametrize(("shell", "prefix"), [("zsh", "fit:"), ("fish", "")])
def test_completion_quotes_summary_with_apostrophe(tsvr, monkeypatch, shell, prefix):
    summary = "Tune the model's hyperparameters."
    fit_command = next(command for command in app.registered_commands if command.name == "fit")
    monkeypatch.setattr(fit_command, "help", summary)
    (summary_line,) = (line for line in tsvr("completion", shell).out.splitlines() if "Tune the model" in line)
    assert shlex.split(summary_line)[-1] == prefix + summary


@pytest.mark.parametrize(
    ("shell", "query"),
    [
        ("bash", 'COMP_WORDS=(tsvr cv --algo tp); COMP_CWORD=3; _tsvr; echo "${COMPREPLY[@]}"'),
        ("fish", "complete -C 'tsvr cv --algo tp'"),
    ],
    ids=["bash", "fish"],
)
def test_shell_completes_algorithm_name(shell, query):
    if not shutil.which(shell):
        pytest.skip(f"requires {shell}")
    script_path = shlex.quote(str(ROOT / f"completions/tsvr.{shell}"))
    result = subprocess.run([shell, "-c", f"source {script_path}; {query}"], capture_output=True, text=True)
    assert result.stdout.split()[0] == "tpisvr"
