"""Test that runs the tutorial in docs/your-algorithm.md verbatim, with a wheel installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

EXPECTED_LATEX_FRAGMENTS = (
    "WTSVR",
    "Huber TSVR",
    "rbf kernel",
    r"\pm",
    "2^{",
    r"\label{",
    "Constant",
    "reg is tuned",
    "Holm",
)


def test_custom_algorithm_tutorial_with_installed_wheel(tmp_path, monkeypatch):
    pytest.importorskip("pip")
    monkeypatch.chdir(tmp_path)
    tutorial = (ROOT / "docs/your-algorithm.md").read_text()
    algorithm_source, paper_source, shell_script = (
        re.search(f"```{language}\n(.*?)```", tutorial, re.S)[1] for language in ("python", "latex", "sh")
    )
    *tsvr_commands, latex_command = shell_script.splitlines()
    assert algorithm_source == (ROOT / "examples/wtsvr.py").read_text()
    assert algorithm_source.count("\n") < 25
    assert len(tsvr_commands) < 5

    site_directory = tmp_path / "site"
    environment = os.environ | {
        "PYTHONPATH": str(site_directory),
        "PATH": f"{site_directory / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }

    def run_shell_command(command, working_directory=tmp_path):
        result = subprocess.run(
            command, shell=True, cwd=working_directory, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-1000:] + result.stderr
        return result.stdout

    run_shell_command(f"'{sys.executable}' -m hatchling build -t wheel -d '{tmp_path}'", ROOT)
    run_shell_command(f"'{sys.executable}' -m pip install --no-index --no-deps --target site *.whl")
    package_path = run_shell_command(f"'{sys.executable}' -c 'import tsvr_cli; print(tsvr_cli.__file__)'")
    assert package_path.startswith(str(site_directory))

    Path("wtsvr.py").write_text(algorithm_source)
    Path("paper.tex").write_text(paper_source)
    for command in tsvr_commands:
        run_shell_command(command)
    score_tables, contamination_tables = (Path(name).read_text() for name in re.findall(r"> (\S+\.tex)", shell_script))
    for fragment in EXPECTED_LATEX_FRAGMENTS:
        assert fragment in score_tables
    labels = re.findall(r"\\label\{.*?\}", score_tables + contamination_tables)
    assert len(labels) == len(set(labels))
    assert r"\label{tab:rmse-2}" not in labels  # the RMSE table is not split
    figure_names = re.findall(r"--plot (\S+)", shell_script)
    assert len(figure_names) == 2
    for figure_name in figure_names:
        assert Path(figure_name).read_bytes().startswith(b"%PDF")
    if shutil.which("pdflatex"):
        assert "Output written on paper.pdf" in run_shell_command(f"{latex_command} < /dev/null")
