"""The process entry point, which configures the runtime and converts exceptions to messages and exit statuses."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress

from tsvr_cli.cli.app import app
from tsvr_cli.cli.console import print_notes
from tsvr_cli.errors import TsvrError, UsageError


def run_command(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments` (by default `sys.argv[1:]`) and return its exit status.

    The status is 0 on success or a broken pipe, 1 on failure, 2 on invalid usage and 130 on a keyboard interrupt.
    """
    try:
        try:
            app(arguments, prog_name="tsvr")
        finally:
            with suppress(BrokenPipeError):  # a broken pipe must not mask an exception from the command
                sys.stdout.flush()
    except SystemExit as system_exit:
        # Typer handles a broken pipe by wrapping the streams and exiting with status 1.
        return 0 if isinstance(system_exit.__context__, BrokenPipeError) else int(system_exit.code or 0)
    except BrokenPipeError:
        return 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print_notes([f"Error: {_format_error(error)}"])
        if os.environ.get("TSVR_TRACEBACK"):
            raise
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _format_error(error: Exception) -> str:
    if isinstance(error, TsvrError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; decrease --memory, --landmarks or --jobs"
    if isinstance(error, OSError):
        return f"{error.filename or 'cannot write the output'}: {error.strerror or error}"
    return f"unexpected {type(error).__name__}: {error}. Set TSVR_TRACEBACK=1 to print the traceback."


def main() -> None:
    """Configure the process, run the command in `sys.argv`, and exit with its status."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # tsvr has its own thread pool, so BLAS threads are unnecessary
    # The background thread of Arrow's jemalloc cannot be stopped, and would prevent workers from forking.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    gc.set_threshold(300_000)  # garbage collection during imports otherwise takes 10% of a short run
    # Convert termination signals to SystemExit, so that incomplete output files are removed.
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(getattr(signal, name), lambda signal_number, _: sys.exit(128 + signal_number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_status = run_command()
    with suppress(OSError):
        sys.stderr.flush()
    # All output is flushed. Skip interpreter shutdown, which would join leftover threads and unload large libraries.
    os._exit(exit_status)
