"""Tests that require a subprocess: pipes, signals and imported modules."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import COMMAND, HOUSES, ROOT, WAVE, filter_running, make_regression, start_command, wait_until, write_csv


def test_fit_from_stdin_and_predict_to_closed_pipe(tsvr, tmp_path):
    subprocess.run([*COMMAND, "fit", "-o", "m"], input=WAVE.read_bytes(), check=True, capture_output=True)
    (tmp_path / "large.csv").write_text("x\n" + "1.5\n" * 400_000)
    process = start_command("predict", "m", "large.csv")
    assert process.stdout.readline() == "prediction\n"
    process.stdout.close()
    with process:
        assert process.wait(60) == 0
        assert process.stderr.read() == ""


def test_predict_streams_rows_from_pipe(tsvr):
    tsvr("fit", WAVE, "-o", "m")
    header, *data_lines = WAVE.read_text().splitlines(keepends=True)
    expected_lines = tsvr("predict", "m", WAVE).out.splitlines()
    process = start_command("predict", "m")
    process.stdin.write(header)
    for row_number, line in enumerate(data_lines[:3], 1):
        process.stdin.write(line)
        process.stdin.flush()
        if row_number == 1:
            assert process.stdout.readline() == "prediction\n"
        assert float(process.stdout.readline()) == pytest.approx(float(expected_lines[row_number]))
    assert process.communicate(timeout=60) == ("", "")


def test_fit_does_not_block_on_terminal_stdin():
    controller_fd, terminal_fd = os.openpty()
    result = subprocess.run([*COMMAND, "fit"], stdin=terminal_fd, capture_output=True, text=True, timeout=60)
    os.close(controller_fd)
    os.close(terminal_fd)
    assert result.returncode == 2
    assert "Specify a file, or pipe data to stdin" in result.stderr


@pytest.mark.parametrize(
    "arguments", [("fit", "-a", "tsvr", "--solver", "quadprog"), ("compare", "--solver", "quadprog", "-a", "tsvr")]
)
def test_sigint_during_quadprog_stops_workers_and_preserves_output(tmp_path, arguments):
    data_path, model_path = write_csv(tmp_path / "d.csv", *make_regression(2500)), tmp_path / "m"
    model_path.write_text("original")
    process = start_command(*arguments, data_path, "-o", model_path)
    parent = psutil.Process(process.pid)
    wait_until(lambda: sum(member.cpu_times().user for member in [parent, *parent.children()]) > 2.5)
    workers = parent.children()
    process.send_signal(signal.SIGINT)
    # The solver would run for minutes, so this timeout tests the interrupt and not the speed of the machine.
    _, stderr = process.communicate(timeout=15)
    assert "Traceback" not in stderr
    assert process.returncode == 130
    wait_until(lambda: not filter_running(workers))
    assert model_path.read_text() == "original"


@pytest.mark.parametrize(
    ("arguments", "unused_modules"),
    [
        (["--help"], {"numpy", "rich"}),
        (["compare", "--help"], {"numpy", "rich"}),
        (["fit", HOUSES, "-k", "rbf", "-a", "tbsvr"], {"sklearn", "scipy", "pandas", "joblib", "matplotlib"}),
        (
            ["predict", ROOT / "tests/fixtures/format1_learned.joblib", HOUSES],
            {"sklearn", "scipy", "pandas", "joblib", "rich"},
        ),
        (["compare", HOUSES], {"sklearn", "scipy", "pandas", "matplotlib", "distributed"}),
    ],
)
def test_command_does_not_import_unused_modules(arguments, unused_modules):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & unused_modules


@pytest.mark.parametrize("command", ["compare", "fit"])
def test_output_files_written_with_broken_stdout_and_stderr(tmp_path, command):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    arguments = command, HOUSES, "-o", tmp_path / "m", "--plot", tmp_path / "f.png"
    result = subprocess.run([*COMMAND, *arguments], stdout=write_fd, stderr=write_fd)
    os.close(write_fd)
    assert result.returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.png", "m"]


@pytest.mark.parametrize("device_path", ["/dev/stdout", "/dev/fd/1"])
def test_output_to_stdout_device_appends(tsvr, tmp_path, device_path):
    tsvr("fit", WAVE, "-o", "m")
    log_path = tmp_path / "log"
    log_path.write_text("original\n")
    with log_path.open("a") as log_file:
        subprocess.run([*COMMAND, "predict", "m", WAVE, "-o", device_path], stdout=log_file, check=True)
    assert log_path.read_text() == "original\n" + tsvr("predict", "m", WAVE).out


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGTERM])
def test_termination_signal_removes_temporary_file(tsvr, tmp_path, signal_number):
    tsvr("fit", WAVE, "-o", "m")
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup, which ignores SIGHUP
    process = start_command("predict", "m", "-o", "out.csv")
    signal.signal(signal.SIGHUP, previous_handler)
    process.stdin.write("x\n1.5\n")
    process.stdin.flush()
    wait_until(lambda: list(tmp_path.glob(".*.part")))
    process.send_signal(signal_number)
    with process:
        assert process.wait(30) == 128 + signal_number
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
