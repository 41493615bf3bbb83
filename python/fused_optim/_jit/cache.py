"""Compiled kernels on disk.

An entry is written under a name of its own and then renamed, so processes need no lock, and it
ends in a checksum, so a damaged one is only a miss. Nothing that goes wrong here is an error.
"""

import contextlib
import hashlib
import logging
import os
import stat
import tempfile
import time
from pathlib import Path

_log = logging.getLogger("fused_optim")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 24 * 3600


def directory() -> Path:
    root = os.environ.get("FUSED_OPTIM_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fused-optim")
    return Path(os.path.expanduser(root), f"kernels-{os.getuid()}")


def read(pattern: str) -> bytes | None:
    """The first sound entry whose name matches."""
    paths = sorted(directory().glob(pattern)) if _is_private(directory()) else []
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as file:
            entry = file.read()
            image, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
            if _is_ours(os.fstat(file.fileno())) and checksum == _checksum(path.name, image):
                return image
    return None


def write(name: str, image: bytes) -> None:
    folder = directory()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            raise PermissionError("others can write to it")
        _remove_abandoned(folder)
        descriptor, temporary = tempfile.mkstemp(prefix="partial-", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(image + _checksum(name, image))
            os.replace(temporary, folder / name)
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        _log.warning("Not caching kernels in %s (%s); set FUSED_OPTIM_CACHE_DIR", folder, error)


def _checksum(name: str, image: bytes) -> bytes:
    return hashlib.sha256(name.encode() + image).digest()


def _is_private(folder: Path) -> bool:
    """Entries are code that will be run, so nobody else may be able to put one there."""
    try:
        return _is_ours(folder.stat())
    except OSError:
        return False


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _remove_abandoned(folder: Path) -> None:
    """What killed processes left half written."""
    for path in folder.glob("partial-*"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                path.unlink()
