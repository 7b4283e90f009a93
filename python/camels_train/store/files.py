"""Writing and reading single files, so that none is ever left half written or misread."""

import contextlib
import errno
import os
import textwrap
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from camels_train.errors import UserError, is_out_of_memory

PARTIAL = ".camels-partial"  # ends the name of a file while it is being written
_IS_A_FOLDER = 0x10  # of a zip entry's attributes
# What Windows and some network file systems answer, which cannot sync a folder.
_CANNOT_SYNC = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def write_failed(path: Path, error: OSError) -> UserError:
    return UserError(f"Could not write {path} ({error.strerror}). What was saved before is intact.")


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Could not remove {path} ({error.strerror}).") from error


def _sync_folder(folder: Path) -> None:
    """Otherwise a power cut could take back a file's new name."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise UserError(
                f"Could not sync {folder} ({error.strerror}). What was last written there may not "
                "outlast a power cut."
            ) from error


@contextlib.contextmanager
def replacing(
    path: Path, outdated: Iterable[Path] = (), partial: Path | None = None
) -> Iterator[BinaryIO]:
    """A file to write to. A crash at any moment leaves either the old file or the new one.

    The files in ``outdated`` are removed once the new one is whole, and before it takes its place.
    Until then it is ``partial``. That name is the same each time, so a crash's leftover is reused.
    """
    partial = partial or path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for each in outdated:
            remove(each)
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise write_failed(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def reading(path: Path, fault: str = "is damaged, or was not written by camels") -> Iterator[None]:
    """Names the file in any error that comes of its content."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist.") from error
    except PermissionError as error:
        raise UserError(f"Could not read {path} ({error.strerror}).") from error
    except KeyError as error:
        raise UserError(f"{path} {fault}: it lacks {error}.") from error
    except Exception as error:  # each parser has its own types for a damaged file
        if is_out_of_memory(error):
            raise
        raise UserError(f"{path} {fault}.") from error


@contextlib.contextmanager
def loading_state(path: Path) -> Iterator[None]:
    """For loading a checkpoint that has been read into a model and a method."""
    fault = "does not fit this model and method"
    with reading(path, fault):
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = textwrap.shorten(str(error), 400)
            raise UserError(f"{path} {fault}. {cause}") from error


def check_version(content: dict[str, Any], newest: int, path: Path) -> None:
    if content["format_version"] > newest:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{newest}. Upgrade camels-ext."
        )


def write_archive(path: Path, content: dict[str, Any]) -> None:
    """Each tensor goes straight to the file."""
    import torch  # here, so that reading a manifest does without it

    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with replacing(path) as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch hides a full disk or Ctrl-C behind its own error
                raise error.__context__ or error from None
            file.flush()
            if objects := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise UserError(
                    f"{path} was not written, as it could not be read back safely: the method or "
                    f"the model saves a {objects[0]}. Save tensors and plain values only."
                )
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def read_archive(path: Path, newest_version: int) -> dict[str, Any]:
    import torch

    with reading(path), path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:  # torch.load checks no checksum itself
            # No checksum covers this flag, with which torch would leave a tensor unfilled.
            is_flagged = any(entry.external_attr & _IS_A_FOLDER for entry in archive.infolist())
            if is_flagged or archive.testzip() is not None:
                raise UserError(f"{path} is damaged: it does not match its checksums.")
        file.seek(0)
        content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
        check_version(content, newest_version, path)
        return content
