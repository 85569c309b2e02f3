"""Building a folder out of sight, and moving it into place when it is whole."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ptq_cli.errors import InputError, MachineError
from ptq_cli.source.checkpoint import CONFIG, MANIFEST, Checkpoint


def check_destination(output: Path, source: Checkpoint, force: bool) -> None:
    if any(not part.strip() for part in output.parts) or "\0" in str(output):
        raise InputError(f"{str(output)!r} is not a usable folder name.")
    try:
        place = output.resolve()
        held = (source.folder.resolve(), *(path.resolve() for path in source.weight_files))
        if any(path.is_relative_to(place) for path in held):
            raise InputError(f"{output} holds the source, which ptq never overwrites. Choose another folder.")
        if not place.exists():
            return
        if not place.is_dir():
            raise InputError(f"{output} is a file. Give a folder that is absent or empty.")
        if not any(place.iterdir()):
            return
        is_release = (place / MANIFEST).is_file()
    except (OSError, RuntimeError) as error:
        raise _write_error(output, error) from error
    if not is_release:
        raise InputError(f"{output} is not empty and holds no ptq manifest, so ptq leaves it. Choose another folder.")
    if not force:
        raise InputError(f"{output} already holds a release. Choose another folder, or use `ptq quantize --force`.")


@contextlib.contextmanager
def staged(output: Path, source: Checkpoint, force: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block succeeds and is removed if not."""
    check_destination(output, source, force)
    place = output.resolve()
    # A mount point cannot be renamed, and a shell that stands in a renamed folder is stranded.
    stays = place.is_dir() and (os.path.ismount(place) or place == Path.cwd() or not os.access(place.parent, os.W_OK))
    work = (place if stays else place.parent) / f".ptq-partial-{secrets.token_hex(4)}"
    new, old = work / "new", work / "old"
    missing = [parent for parent in place.parents if not parent.exists()]
    try:
        new.mkdir(parents=True)
        yield new
        if stays:
            _swap_contents(place, new, old)
        else:
            check_destination(output, source, force)  # it may have been filled meanwhile
            _move_all([(place, old), (new, place)] if place.exists() else [(new, place)])
    except OSError as error:
        raise _write_error(output, error) from error
    finally:
        shutil.rmtree(work, ignore_errors=True)
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()


def _swap_contents(place: Path, new: Path, old: Path) -> None:
    def marks_completion(path: Path) -> tuple[bool, bool]:
        return path.name == MANIFEST, path.name == CONFIG

    old.mkdir()
    leaving = sorted((path for path in place.iterdir() if path != new.parent), key=marks_completion, reverse=True)
    arriving = sorted(new.iterdir(), key=marks_completion)
    _move_all([(path, old / path.name) for path in leaving] + [(path, place / path.name) for path in arriving])


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for origin, goal in moves:
            origin.rename(goal)
            undo.callback(goal.rename, origin)
        undo.pop_all()


def _write_error(output: Path, error: OSError | RuntimeError) -> InputError | MachineError:
    code, reason = (error.errno, error.strerror) if isinstance(error, OSError) else (errno.ELOOP, str(error))
    if code in (errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP):
        return InputError(f"Cannot make the folder {output}: {reason}. Choose another path.")
    advice = "Free some space" if code in (errno.ENOSPC, errno.EDQUOT) else "Check its permissions"
    return MachineError(f"Cannot write {output}: {reason}. {advice}, or choose another folder.")
