"""Opens local and remote files alike, and retries passing faults without losing or repeating a record."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from time import sleep, time
from typing import Any, TypeVar

from nemo_fim.errors import FIMError
from nemo_fim.terminal_text import visible

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0
_LONGEST_ASKED_WAIT = 3600.0
_NETWORK_LIBRARIES = ("aiohttp", "botocore", "datasets", "fsspec", "http", "httpx", "huggingface_hub", "urllib3")


def _forget_event_loop() -> None:
    """A forked loader worker would wait for ever on the thread of its parent's."""
    if reset := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        reset()


os.register_at_fork(after_in_child=_forget_event_loop)


def is_remote(url: str) -> bool:
    return "://" in url and not url.startswith("file://")


def redacted(text: str) -> str:
    """Text with the passwords and queries of its URLs taken out."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def printable(url: str) -> str:
    """A file's name for a message."""
    return visible(redacted(url))


def filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise FIMError(f"{printable(url)} cannot be opened: {error}") from None


def retrying(url: str, retries: int, read: Callable[[int], Iterator[Item]]) -> Iterator[Item]:
    """`read` is told how many items to pass over: after a fault, those that were already yielded."""
    done = failures = 0
    while True:
        try:
            for item in read(done):
                yield item
                done, failures = done + 1, 0
            return
        except Exception as error:
            is_fault = isinstance(error, OSError | TimeoutError) or type(error).__module__.startswith(
                _NETWORK_LIBRARIES
            )
            if isinstance(error, FIMError) or not is_fault:
                raise
            if not is_remote(url):
                raise FIMError(
                    f"{printable(url)} cannot be read: {error}. Mend that, or leave it out with --exclude."
                ) from None
            status, headers = _answer(error)
            cause = f"HTTP {status}" if status else redacted(f"{type(error).__name__}: {error}")
            if status in (401, 403):
                raise FIMError(
                    f"{printable(url)} refused access ({cause}). Check the name. For a private or gated data set on "
                    "huggingface.co, accept its terms and set HF_TOKEN."
                ) from None
            if failures >= retries:
                raise FIMError(
                    f"{printable(url)} could not be read in {failures + 1} tries ({cause}). "
                    "Check the address and run again; what is done is kept."
                ) from None
            logger.warning("%s: %s. Trying again.", printable(url), cause)
            sleep(max(min(_FIRST_WAIT * 2 ** min(failures, 16), _LONGEST_WAIT), _asked_wait(headers)))
            failures += 1


def retried(url: str, retries: int, call: Callable[[], Item]) -> Item:
    return next(retrying(url, retries, lambda _done: iter([call()])))


def _answer(error: BaseException | None) -> tuple[int | None, Any]:
    """The server's status and headers. fsspec and the Hub's client wrap them in errors of their own."""
    while error is not None:
        response = getattr(error, "response", None)
        status = getattr(error, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            return status, getattr(error, "headers", None) or getattr(response, "headers", None) or {}
        error = error.__cause__ or error.__context__
    return None, {}


def _asked_wait(headers: Any) -> float:
    """Retry-After is a count of seconds or a date."""
    asked = headers.get("Retry-After", "0").strip()
    try:
        return min(
            int(asked) if asked.isdigit() else parsedate_to_datetime(asked).timestamp() - time(), _LONGEST_ASKED_WAIT
        )
    except ValueError:
        return 0
