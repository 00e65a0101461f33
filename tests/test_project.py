"""Tests of the repository: import layers, generated files, and the examples in the documentation."""

import ast
import os
import re
import shlex

import pytest
from support import HOUSES, ROOT

from tsvr_cli.names import ALGORITHMS, KERNELS

PACKAGE_DIRECTORY = ROOT / "tsvr_cli"
COMMAND_NAMES = (
    "fit",
    "predict",
    "score",
    "cv",
    "compare",
    "rank",
    "inspect",
    "explain",
    "export",
    "generate",
    "completion",
)
# A module may import only from its own layer and from the layers that follow it.
LAYERS = """
    __main__ cli estimators variant api export reports evaluation inspection io timeseries training selection model
    algorithms kernels solvers losses metrics preprocessing data linalg backend parameters names progress text errors
    arrays __init__
"""
COMPLETION_FILE_NAMES = {"bash": "tsvr.bash", "zsh": "_tsvr", "fish": "tsvr.fish"}
DOCUMENTATION_PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_imports_follow_layer_order():
    layers = LAYERS.split()
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        layer_index = layers.index(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts[0])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tsvr_cli"):
                for alias in node.names:
                    imported_layer = f"{node.module}.{alias.name}".split(".")[1].replace("__version__", "__init__")
                    assert layers.index(imported_layer) >= layer_index, f"{path} imports {imported_layer}"


def test_generic_modules_have_no_algorithm_or_kernel_literals():
    exempt_path_parts = {"algorithms", "kernels", "names.py", "estimators.py", "model_file", "onnx_model.py"}
    exempt_path_parts.add("contamination.py")  # "laplace" is also a noise distribution
    forbidden_literals = {*ALGORITHMS, *KERNELS, "eps"} - {"tsvr"}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        if exempt_path_parts.isdisjoint(path.parts):
            literals = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
            assert not literals & forbidden_literals, path


def assert_generated_file_current(path, expected_text):
    """Assert that `path` contains `expected_text`, after writing that text if TSVR_REGENERATE is set."""
    if os.environ.get("TSVR_REGENERATE"):
        path.write_text(expected_text)
    assert path.read_text() == expected_text, "run: make generated"


def test_command_reference_is_current(tsvr, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    help_texts = {"tsvr": tsvr("--help").out} | {f"tsvr {name}": tsvr(name, "--help").out for name in COMMAND_NAMES}
    for command, help_text in help_texts.items():
        assert "Example" in help_text, command
    sections = "".join(f"\n## {command}\n\n```text\n{help_text}```\n" for command, help_text in help_texts.items())
    expected_text = "# Command reference\n\nThe output of `--help`.\n" + sections
    assert_generated_file_current(ROOT / "docs/commands.md", expected_text)


@pytest.mark.parametrize("shell", COMPLETION_FILE_NAMES)
def test_completion_script_is_current(tsvr, shell):
    assert_generated_file_current(ROOT / "completions" / COMPLETION_FILE_NAMES[shell], tsvr("completion", shell).out)


def expand_arguments(command_line, directory):
    """Split `command_line` as a shell would, and expand each glob pattern that matches files in `directory`."""
    arguments = []
    for token in shlex.split(command_line, comments=True):
        matches = sorted(directory.glob(token)) if "*" in token else []
        arguments += matches or [token]
    return arguments


@pytest.mark.parametrize("page_path", DOCUMENTATION_PATHS, ids=lambda path: path.name)
def test_documentation_examples_run(tsvr, tmp_path, page_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for language, code_block in re.findall(r"```(sh|python)\n(.*?)```", page_path.read_text(), re.S):
        if language == "python":
            exec(code_block, {})
        if page_path.name != "your-algorithm.md":  # test_wheel.py runs the commands of this page
            for command_line in re.findall(r"^tsvr (.*)", code_block, re.M):
                tsvr(*expand_arguments(command_line, tmp_path))


@pytest.mark.parametrize("page_path", DOCUMENTATION_PATHS, ids=lambda path: path.name)
def test_documentation_links_resolve(page_path):
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page_path.read_text()):
        assert (page_path.parent / link).exists(), link


def parse_score_rows(text):
    return re.findall(r"^(\w+) +(\d+\.\d+) [ *] +(\S+) +(\S+) ", text, re.M)


def test_readme_scores_match_compare_output(tsvr):
    expected = parse_score_rows(tsvr("compare", HOUSES).out)
    assert len(expected) == 6
    assert parse_score_rows((ROOT / "README.md").read_text()) == expected
