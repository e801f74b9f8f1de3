"""Printing the log messages and warnings of the commands."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Handler(logging.Handler):
    """A log handler that prints messages above the progress bar.

    Warnings and errors go to stderr. Other messages go to stdout, unless `info_to_stderr` is true.
    """

    def __init__(self, info_to_stderr: bool) -> None:
        super().__init__()
        self.info_to_stderr = info_to_stderr

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Imported here, because printing a help text doesn't need it.

        to_stderr = self.info_to_stderr or record.levelno >= logging.WARNING
        stream = sys.stderr if to_stderr else sys.stdout
        encoding = stream.encoding or "utf-8"
        tqdm.write(record.getMessage().encode(encoding, "replace").decode(encoding), file=stream)
        stream.flush()


def _show_warning(message: Warning | str, *details: Any) -> None:
    logging.getLogger("stn").warning("Warning: %s", message)


@contextmanager
def console(info_to_stderr: bool = False) -> Iterator[None]:
    """Print the package's log messages, and print Python warnings without their source lines.

    In distributed training, only the first process prints messages below the error level.
    """
    logger = logging.getLogger("stn")
    previous = logger.handlers, logger.level
    is_rank_zero = os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"
    logger.handlers = [_Handler(info_to_stderr)]
    logger.setLevel(logging.INFO if is_rank_zero else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            # Hide Pillow's warning about large images, since the package has its own size limit.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            yield
    finally:
        logger.handlers = previous[0]
        logger.setLevel(previous[1])
