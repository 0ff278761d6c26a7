"""The entry point, which runs a command and turns its errors into exit statuses."""

import shlex
import signal
import sys
import traceback
from types import FrameType

from convcheck.errors import CheckStopped, UsageError
from convcheck.text import printable

BAD_USAGE = 2
INCOMPLETE = 3
OUR_FAULT = 4


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    import typer

    from convcheck.cli.app import app

    try:
        typed = shlex.join(["convcheck", *arguments])
        status: int | None = app(arguments or ["--help"], prog_name="convcheck", standalone_mode=False, obj=typed)
    except UsageError as error:
        return _refuse(str(error))
    except CheckStopped as error:
        print(f"convcheck: {error.status}: {printable(str(error))}.", file=sys.stderr)
        return INCOMPLETE
    except typer.TyperException as error:
        return _refuse(f"{error.format_message().rstrip('.')}. See convcheck --help.")
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except Exception:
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
