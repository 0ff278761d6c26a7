"""Moving what `convert` wrote into the user's folder, without destroying anything of theirs."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from convcheck.errors import UsageError
from convcheck.files import write_whole

_LEDGER = ".convcheck-written.json"


def require_room(out: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    """Only what an earlier conversion wrote, and nobody has changed since, may be replaced."""
    ledger, read = _ledger(out), [path.resolve() for path in inputs]
    for path in (out / name for name in names):
        if any(source.is_relative_to(path.resolve()) for source in read):
            raise UsageError(f"the conversion would replace {path}, which this run reads. Pass another --out.")
        if path.exists() and ledger.get(path.name) != _digest(path):
            raise UsageError(
                f"the conversion would replace {path}, which is not as convert left it. Move it, or pass another --out."
            )


def deliver(staged: Path, out: Path, names: Iterable[str]) -> tuple[str, ...]:
    """Gives the names of the files and folders. Those of `names` that were not written this time are removed."""
    written = sorted(staged.iterdir())
    ledger = _ledger(out) | {path.name: _digest(path) for path in written}
    try:
        drafts = {path.name: Path(shutil.move(path, _cleared(out / f".{path.name}.draft"))) for path in written}
        for name in names if written else ():
            _cleared(out / name)
        write_whole(out / _LEDGER, json.dumps(ledger, indent=1))
        for name, draft in drafts.items():
            draft.replace(out / name)
    except OSError as error:
        raise UsageError(f"cannot write to {out}: {error.strerror}. Pass another --out.") from error
    finally:
        for path in written:
            _cleared(out / f".{path.name}.draft")
    return tuple(drafts)


def _cleared(path: Path) -> Path:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    return path


def _ledger(out: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((out / _LEDGER).read_text()))
    return {}


def _digest(path: Path) -> str:
    if path.is_dir():
        return hashlib.sha256(str([(p.name, _digest(p)) for p in sorted(path.iterdir())]).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
