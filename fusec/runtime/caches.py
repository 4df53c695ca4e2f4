"""Bounded caches: in memory, and machine code on disk."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

DISK_LIMIT = 256 << 20
_SUFFIX = ".fusec"
_CHECKSUM_BYTES = 32


class BoundedCache(dict[_Key, _Value]):
    """Forgets its older half when it is full. Look-ups are a plain dict's, and need no lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def remember(self, key: _Key, value: _Value) -> _Value:
        if len(self) >= self.limit:
            for old in list(self)[: self.limit // 2]:
                self.pop(old, None)
        self[key] = value
        return value


class MachineCode(NamedTuple):
    image: bytes
    log: str = ""
    spill_bytes: int = 0


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def disk_folder() -> Path:
    if chosen := os.environ.get("FUSEC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusec")


def load_code(key: str) -> MachineCode | None:
    """None if the entry is missing or damaged, or if somebody else could have written it."""
    path = disk_folder() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    payload = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != _checksum(key, payload):
        return None
    with suppress(OSError):
        os.utime(path)
    header, _, image = payload.partition(b"\n")
    return MachineCode(image, *json.loads(header))


def store_code(key: str, code: MachineCode) -> None:
    """Does nothing if the folder cannot be written. Of two processes that race, either may win."""
    payload = json.dumps(code[1:]).encode() + b"\n" + code.image
    with suppress(OSError):
        publish(disk_folder() / (key + _SUFFIX), _checksum(key, payload) + payload)
        _trim(disk_folder())


def publish(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, and never a part."""
    disk_folder().mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A draft that is left by a crash has the entries' suffix, so it is trimmed with them.
    descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", disk_folder())
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
    os.replace(draft, path)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _trim(folder: Path) -> None:
    with os.scandir(folder) as listing:
        entries = [(entry.stat(), entry.path) for entry in listing if entry.name.endswith(_SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > DISK_LIMIT:
            os.unlink(path)
