"""The entry point, which runs a command and turns its errors into exit statuses."""

import os
import shlex
import signal
import sys
import traceback
from types import FrameType

from convcheck.errors import CheckStopped, UsageError, brief, is_out_of_room
from convcheck.text import printable

BAD_USAGE = 2
INCOMPLETE = 3
OUR_FAULT = 4


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and print that it cannot.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    import typer

    from convcheck.cli.app import app

    try:
        typed = shlex.join(["convcheck", *arguments])
        status: int | None = app(arguments or ["--help"], prog_name="convcheck", standalone_mode=False, obj=typed)
        sys.stdout.flush()
    except UsageError as error:
        return _refuse(str(error))
    except CheckStopped as error:
        print(f"convcheck: {error.status}: {printable(str(error))}.", file=sys.stderr)
        return INCOMPLETE
    except typer.TyperException as error:
        return _refuse(f"{error.format_message().rstrip('.')}. See convcheck --help.")
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, MemoryError):
            return _refuse("there is not enough memory for this model and its inputs. Give smaller inputs.")
        if is_out_of_room(error):
            return _refuse(f"{brief(error)}. Make room in TMPDIR, in --out and where standard output goes.")
        traceback.print_exc()
        print("convcheck: this is a fault in convcheck itself, and no verdict on the model.", file=sys.stderr)
        return OUR_FAULT
    if not arguments:
        return BAD_USAGE
    return status or 0


def _refuse(message: str) -> int:
    print(f"convcheck: error: {printable(message)}", file=sys.stderr)
    return BAD_USAGE


def _stop(number: int, _frame: FrameType | None) -> None:
    """Exit by an exception, so that the workers and the scratch files are cleaned up."""
    sys.exit(128 + number)
