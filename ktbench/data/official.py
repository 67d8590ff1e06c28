"""The official ASSISTments 2009 files, known by size and checksum."""

import hashlib
from pathlib import Path
from typing import NamedTuple


class OfficialFile(NamedTuple):
    size: int
    sha256: str


OFFICIAL_FILES = {
    "collapsed": OfficialFile(
        64_412_812, "162ef8d2d28bcbfea6591a282994062bd8d5eaa00636544292a0d268dca6e5da"
    ),
    "corrected": OfficialFile(  # As a zip.
        9_084_422, "10c4fa76ae9410d8577cf9604cf21f8eed029552717a4b281d64945cf44ebe46"
    ),
    "original": OfficialFile(
        83_201_940, "f22e3fb7872c1784ce93b0f9ebabbe0cbcac4f896fd8b4a11667b9715d77dbdc"
    ),
}


def official_variant(path: Path) -> str | None:
    """Which official file `path` is, if any."""
    for variant, official in OFFICIAL_FILES.items():
        if path.is_file() and path.stat().st_size == official.size:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == official.sha256:
                    return variant
    return None
