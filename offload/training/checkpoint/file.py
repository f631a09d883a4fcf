"""A checkpoint on the drive: each rank's tensors, and a manifest that describes and checks them."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offload.base.errors import CheckpointError, UsageError
from offload.base.sizes import MB

VERSION = 2  # version 1 is that of one rank and AdamW
MANIFEST = "manifest.json"
_MOST_MANIFEST_BYTES = 512 * MB
_MOST_PIECE_BYTES = 64 * MB

Piece = tuple[int, int, str]  # its offset in the file, its bytes and its checksum


class DamagedError(CheckpointError):
    """A file of a checkpoint is missing, cut short or altered."""


def tensors_name(rank: int) -> str:
    return f"tensors-{rank:d}.bin" if rank else "tensors.bin"


def checksum(data: bytes | memoryview) -> str:
    try:
        import xxhash
    except ImportError:
        raise UsageError("Checkpoints need xxhash: pip install xxhash.") from None
    return xxhash.xxh3_64_hexdigest(data)


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    manifest = {"version": VERSION, "checksum": checksum(json.dumps(contents).encode())}
    with (folder / MANIFEST).open("w") as output:
        json.dump(manifest | {"contents": contents}, output)
        output.flush()
        os.fsync(output.fileno())


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        with (folder / MANIFEST).open("rb") as source:
            manifest = json.loads(source.read(_MOST_MANIFEST_BYTES))
        version, contents = manifest["version"], manifest["contents"]
        is_whole = manifest["checksum"] == checksum(json.dumps(contents).encode())
    except UsageError:
        raise
    except OSError as error:
        raise DamagedError(f"{MANIFEST} cannot be read: {error.strerror or error}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(f"{MANIFEST} is not a manifest") from None
    if version not in (1, VERSION):
        raise CheckpointError(
            f"{folder} has version {version} of the format, and this offload reads up to "
            f"{VERSION}. Upgrade offload."
        )
    if not is_whole:
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    return contents


def read_pieces(folder: Path, name: str, entry: dict[str, Any], index: int) -> Iterator[bytearray]:
    """Yields the checked bytes of the entry's tensor number `index`, a piece at a time."""
    file, pieces = tensors_name(entry.get("rank", 0)), entry["pieces"][index]
    try:
        with (folder / file).open("rb", buffering=0) as source:
            for offset, nbytes, expected in pieces:
                data = bytearray(min(nbytes, _MOST_PIECE_BYTES))
                if os.preadv(source.fileno(), [data], offset) < nbytes:
                    raise DamagedError(f"{file} is cut short")
                if checksum(memoryview(data)) != expected:
                    raise DamagedError(f"{name} does not match its checksum")
                yield data
    except OSError as error:
        raise DamagedError(f"{file} cannot be read: {error.strerror or error}") from None


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
