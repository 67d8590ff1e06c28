"""Fetching the official ASSISTments 2009 file, once."""

import logging
import os
import sys
from pathlib import Path

import pooch
import requests

from ktbench.data.official import OFFICIAL_FILES, official_variant
from ktbench.errors import KtbenchError

HOME_PAGE = (
    "https://sites.google.com/site/assistmentsdata/home/2009-2010-assistment-data/"
    "skill-builder-data-2009-2010"
)
URL = (
    "https://drive.usercontent.google.com/download"
    "?id=1NNXHFRxcArrU0ZJSb9BIL56vmUt5FhlE&export=download&confirm=t"
)
FILE_NAME = "skill_builder_data_corrected_collapsed.csv"
TIMEOUT_SECONDS = 15
TERMS = f"""\
The data is by ASSISTments. Its terms ask you to cite it, not to pass it on, and not to try to
identify students: {HOME_PAGE}
Cite: Feng, Heffernan and Koedinger (2009), "Addressing the assessment challenge with an online
system that tutors as it assesses", User Modeling and User-Adapted Interaction 19(3)."""


def official_file() -> Path:
    """The collapsed official file, from the cache folder or else downloaded into it."""
    folder = Path(os.environ.get("KTBENCH_CACHE") or pooch.os_cache("ktbench")).expanduser()
    path = folder / FILE_NAME
    if official_variant(path) == "collapsed":
        return path
    size, sha256 = OFFICIAL_FILES["collapsed"]
    print(f"Downloading ASSISTments 2009 ({size / 1e6:.0f} MB) to {path}\n{TERMS}", file=sys.stderr)
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        downloader = pooch.HTTPDownloader(True, chunk_size=2**16, timeout=TIMEOUT_SECONDS)
        pooch.retrieve(URL, f"sha256:{sha256}", FILE_NAME, folder, downloader=downloader)
    except (OSError, ValueError) as error:
        raise KtbenchError(
            f"Could not download ASSISTments 2009: {_cause(error, folder)}. Get {FILE_NAME} "
            f"from {HOME_PAGE} and pass it with --data FILE."
        ) from error
    finally:
        logger.setLevel(level)
    return path


def _cause(error: Exception, folder: Path) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.RequestException):
        return "the connection failed or timed out"
    if isinstance(error, OSError):
        return f"cannot write to {folder} (KTBENCH_CACHE names another folder)"
    return "what arrived does not match the official file's checksum"
