"""What the commands print."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class _Handler(logging.Handler):
    """Prints above the progress bar: news to stdout, warnings to stderr."""

    def __init__(self, news_to_stderr: bool) -> None:
        super().__init__()
        self.news_to_stderr = news_to_stderr

    def emit(self, record: logging.LogRecord) -> None:
        to_stderr = self.news_to_stderr or record.levelno >= logging.WARNING
        stream = sys.stderr if to_stderr else sys.stdout
        encoding = stream.encoding or "utf-8"
        tqdm.write(record.getMessage().encode(encoding, "replace").decode(encoding), file=stream)
        stream.flush()


def _show_warning(message: Warning | str, *details: Any) -> None:
    logging.getLogger("stn").warning("Warning: %s", message)


@contextmanager
def console(news_to_stderr: bool = False) -> Iterator[None]:
    """Print the package's messages, once however many processes train, and warnings plainly."""
    logger = logging.getLogger("stn")
    before = logger.handlers, logger.level
    is_first = os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"
    logger.handlers = [_Handler(news_to_stderr)]
    logger.setLevel(logging.INFO if is_first else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # we have our own
            yield
    finally:
        logger.handlers = before[0]
        logger.setLevel(before[1])
