"""Building a folder or a file out of sight, and moving it into place when it is whole."""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ptq_cli.base.errors import CheckError, InputError, MachineError
from ptq_cli.base.files import reading, sync
from ptq_cli.base.locks import try_lock
from ptq_cli.checkpoint.checkpoint import CONFIG, MANIFEST, Checkpoint, is_gguf, manifest_beside, read_json_object
from ptq_cli.checkpoint.companions import CARD
from ptq_cli.checkpoint.file_names import first_file, projector_beside, shards_beside, without_shard
from ptq_cli.distributed.process_group import ProcessGroup

CARD_MARK = ", quantized with ptq "
"""Words that tell a card of ptq's from a user's own."""

_WORK = ".ptq-partial"
_WORTH_KEEPING_SECONDS = 120
_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Staging:
    """The hidden folder in which the result for `place` is built. The same `place` always has the same one."""

    place: Path
    folder: Path

    @classmethod
    def towards(cls, output: Path) -> "Staging":
        # A link to an earlier file is replaced, and not what it points to.
        place = output.parent.resolve() / output.name if is_gguf(output) else output.resolve()
        # A mount point cannot be renamed, and a shell that stands in a renamed folder is stranded.
        stays = place.is_dir() and (
            os.path.ismount(place) or place == Path.cwd() or not os.access(place.parent, os.W_OK)
        )
        if stays or os.path.isdir(place / _WORK):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
            return cls(place, place / _WORK)
        digest = hashlib.sha256(os.fsencode(place.name)).hexdigest()[:8]
        return (FileStaging if is_gguf(output) else cls)(place, place.parent / f"{_WORK}-{place.name[:40]}-{digest}")

    @property
    def new(self) -> Path:
        return self.folder / "new"

    @property
    def journal(self) -> Path:
        return self.folder / "journal"

    @property
    def distillation(self) -> Path:
        return self.folder / "distillation"

    @property
    def old(self) -> Path:
        """What `place` held, while the two are being swapped."""
        return self.folder / "old"

    def publish(self) -> None:
        for path in (*self.new.rglob("*"), self.new):
            sync(path)
        if self.folder.parent == self.place:
            self.old.mkdir()
            _move_contents(self.place, self.old)
            (self.folder / "emptied").touch()
            _move_contents(self.new, self.place)
        else:
            if self.place.exists():
                self.place.rename(self.old)
            self.new.rename(self.place)
        sync(self.folder.parent)
        if self.old.exists():
            self.old.rename(self.folder / "replaced")

    def undo_swap(self) -> None:
        """Puts back what a swap that was cut short had taken away."""
        emptied = self.folder / "emptied"
        if self.old.exists() and self.folder.parent == self.place:
            if emptied.exists():
                _move_contents(self.place, self.new)
                emptied.unlink()
            _move_contents(self.old, self.place)
            self.old.rmdir()
        elif self.old.exists() and not (self.place.exists() and any(self.place.iterdir())):
            with contextlib.suppress(FileNotFoundError):
                self.place.rmdir()
            self.old.rename(self.place)
        emptied.unlink(missing_ok=True)
        for leftover in (self.old, self.folder / "replaced"):
            shutil.rmtree(leftover, ignore_errors=True)


class FileStaging(Staging):
    """The same for a GGUF file, which is written from the folder `new`."""

    @property
    def file(self) -> Path:
        return self.folder / "file" / self.place.name

    def publish(self) -> None:
        """Puts the file in place with all that goes with it, and removes what went with the file before."""
        manifest, card = manifest_beside(self.place), card_beside(self.place)
        new = sorted(self.file.parent.iterdir(), key=lambda path: (path.name != manifest.name, path.name == card.name))
        _check_not_anothers(self.place, [self.place.with_name(path.name) for path in new])
        for stale in [*_recorded_files(self.place), manifest] + [card] * is_ptq_card(card):
            if os.path.lexists(stale) and not self.file.with_name(stale.name).exists():
                stale.unlink()
        # With the manifest first, the same command can replace whatever a crash leaves.
        for path in new:
            sync(path)
            path.replace(self.place.with_name(path.name))
        sync(self.place.parent)


def _recorded_files(file: Path) -> list[Path]:
    """The file itself, its shards and its mmproj, as far as the manifest beside it lists them."""
    names: Container[str] = ()
    with contextlib.suppress(InputError):
        names = listed if isinstance(listed := read_json_object(manifest_beside(file)).get("files"), dict) else ()
    return [path for path in (file, projector_beside(file), *shards_beside(file)) if path.name in names]


def _check_not_anothers(file: Path, paths: Iterable[Path]) -> None:
    """Raises InputError if one of `paths` is a shard or an mmproj that ptq did not write for `file`."""
    for path in {projector_beside(file), *shards_beside(file)}.intersection(paths).difference(_recorded_files(file)):
        check_absent(path)


def card_beside(file: Path) -> Path:
    return file.with_name(f"{file.name}.{CARD}")


def is_ptq_card(path: Path) -> bool:
    with reading(path):
        return os.path.isfile(path) and CARD_MARK.encode() in path.read_bytes()  # noqa: PTH113


def check_card_beside(file: Path, writes_card: bool, way_out: str) -> None:
    """Raises InputError if a new `file` would overwrite or outdate a card, which its owner may have edited."""
    card = card_beside(file)
    if os.path.lexists(card) and (writes_card or is_ptq_card(card)):
        fate = "be overwritten" if writes_card else "describe the wrong file"
        raise InputError(f"{card} already exists, and would {fate}. Choose another name, or {way_out}.")


def check_destination(output: Path, source: Checkpoint, force: bool) -> None:
    """Raises InputError unless `output` is absent, empty, or a release that `force` may replace."""
    if is_gguf(output):
        if without_shard(output) != output:
            raise InputError(f"{output} is named like a shard. Give {without_shard(output)}, and --max-shard-size.")
        if not os.path.isfile(manifest_beside(output)):  # noqa: PTH113 - Path.is_file raises on a name that is too long
            check_absent(output)
        elif os.path.lexists(first := first_file(output)) and not force:
            raise InputError(f"{first} already exists. Choose another name, or use `ptq quantize --force`.")
        _check_not_anothers(output, [projector_beside(output), *shards_beside(output)])
        return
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
        # A swap that was cut short is undone once the lock is held, and the folder is judged then.
        if all(path.name == _WORK for path in place.iterdir()) or (place / _WORK / "old").exists():
            return
        is_release = (place / MANIFEST).is_file()
    except (OSError, RuntimeError) as error:
        raise _write_error(output, error) from error
    if not is_release:
        raise InputError(f"{output} is not empty and holds no ptq manifest, so ptq leaves it. Choose another folder.")
    if not force:
        raise InputError(f"{output} already holds a release. Choose another folder, or use `ptq quantize --force`.")


@contextlib.contextmanager
def staged(output: Path, source: Checkpoint, force: bool) -> Iterator[Staging]:
    """Yields a locked Staging, whose `new` becomes `output` on success. On failure, work worth resuming stays."""
    check_destination(output, source, force)
    with locked(output) as work:
        had_work, began, stays = work.journal.exists(), time.monotonic(), False
        try:
            work.undo_swap()
            check_destination(output, source, force)
            work.new.mkdir(exist_ok=True)
            yield work
            check_destination(output, source, force)  # it may have been filled meanwhile
            work.publish()
        except BaseException as error:
            stays = True  # until the old contents are back in their place
            work.undo_swap()
            # Bad input would stop the same command again, so only work that was slow to do is kept after it.
            is_dead_end = isinstance(error, InputError | CheckError) and not (work.new / MANIFEST).exists()
            was_slow = had_work or time.monotonic() - began > _WORTH_KEEPING_SECONDS
            stays = work.journal.exists() and (was_slow or not is_dead_end)
            raise
        finally:
            if not stays:
                work.journal.unlink(missing_ok=True)
                _remove(work.folder)


@contextlib.contextmanager
def staged_together(output: Path, source: Checkpoint, force: bool, world: ProcessGroup) -> Iterator[Staging]:
    """`staged` for a process group: the leader locks and publishes, and the others prove that they see its folder."""
    if world.is_leader:
        with staged(output, source, force) as work, source.unchanged():
            if world.size > 1:
                (work.folder / "token").write_text(token := secrets.token_hex())
                world.broadcast((os.path.relpath(work.folder, work.place), token))
            yield work
        return
    relative, token = world.broadcast(("", ""))
    work = Staging(output.resolve(), Path(os.path.normpath(output.resolve() / relative)))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _token_in(work.folder) != token:
        if time.monotonic() > deadline:
            raise InputError(f"{output} is not the folder that worker 0 writes. All need one shared file system.")
        time.sleep(0.1)
    with source.unchanged():
        yield work


def _token_in(folder: Path) -> str | None:
    try:
        list(folder.parent.iterdir())  # makes NFS forget that the folder was absent
        return (folder / "token").read_text()
    except OSError:
        return None


def is_vacant(folder: Path) -> bool:
    """Whether it is absent, or holds nothing but unfinished work."""
    return not os.path.lexists(folder) or (folder.is_dir() and all(path.name == _WORK for path in folder.iterdir()))


def check_absent(output: Path) -> None:
    if not output.name.strip() or "\0" in str(output):
        raise InputError(f"{str(output)!r} is not a usable file name.")
    if os.path.lexists(output):
        raise InputError(f"{output} already exists, so ptq leaves it. Delete it, or give the name of a new file.")


@contextlib.contextmanager
def staged_file(output: Path, with_card: bool = False) -> Iterator[Path]:
    """Yields the path of a hidden file, which becomes `output` if the block succeeds. A card beside it goes along."""

    def check() -> None:
        check_absent(output)
        check_card_beside(output, with_card, "delete it")

    check()
    with locked(output) as work:
        own = FileStaging(work.place, work.folder / "export")
        try:
            shutil.rmtree(own.folder, ignore_errors=True)
            own.file.parent.mkdir(parents=True)
            yield own.file
            check()
            own.publish()
        finally:
            shutil.rmtree(own.folder, ignore_errors=True)
            if not work.journal.exists():
                _remove(work.folder)


@contextlib.contextmanager
def locked(output: Path) -> Iterator[Staging]:
    missing: list[Path] = []
    try:
        work = Staging.towards(output)
        missing = [parent for parent in work.place.parents if not parent.exists()]
        with try_lock(work.folder / "lock") as is_ours:
            if not is_ours:
                raise InputError(f"Another ptq run is writing {output}. Wait for it, or choose another place.")
            yield work
    except OSError as error:
        raise _write_error(output, error) from error
    finally:
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()


def clear(folder: Path, but: list[Path]) -> None:
    """Deletes all in `folder` but some files, starting with those that mark a model as finished."""
    for path in sorted(folder.iterdir(), key=_marks_completion, reverse=True):
        if path.is_dir():
            shutil.rmtree(path)
        elif path not in but:
            path.unlink()


def _remove(work: Path) -> None:
    """Empties a work folder. It goes with its lock, since another run may start the moment that that is gone."""
    with contextlib.suppress(OSError):
        clear(work, but=[work / "lock"])


def _marks_completion(path: Path) -> tuple[bool, bool]:
    return path.name == MANIFEST, path.name == CONFIG


def _move_contents(origin: Path, goal: Path) -> None:
    """Moves a folder's entries. The manifest and the config are the first to leave the output, and the last to come."""
    is_leaving = goal.is_relative_to(origin)
    for path in sorted(origin.iterdir(), key=_marks_completion, reverse=is_leaving):
        if path.name != _WORK:
            path.rename(goal / path.name)


def _write_error(output: Path, error: OSError | RuntimeError) -> InputError | MachineError:
    code, reason = (error.errno, error.strerror) if isinstance(error, OSError) else (errno.ELOOP, str(error))
    if code in (errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP):
        return InputError(f"Cannot make the folder {output}: {reason}. Choose another path.")
    if code in (errno.ENOSPC, errno.EDQUOT):
        return MachineError(f"Cannot write {output}: {reason}. Free some space, and the same command will carry on.")
    return MachineError(f"Cannot write {output}: {reason}. Check its permissions, or choose another folder.")
