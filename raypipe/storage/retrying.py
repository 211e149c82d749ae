"""Riding out a store's passing failures. Every request to one is made through `with_retries`."""

import errno
import logging
import math
import re
import time
from collections.abc import Callable, Sequence
from functools import partial

import tenacity

from raypipe.errors import RaypipeError, StorageError, hiding_secrets, printable, without_secrets
from raypipe.util.threads import Check, Result, current_checks

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.2, 30
"""A pause is random up to a limit, which starts at the first of these and doubles with each try."""
_QUIET_SECONDS = 30.0
"""A process warns at most once in this time, because all of its threads meet the same outage."""
_warned_at = -math.inf

HIDDEN_REPLY = "Failed to flush response stream"
"""Arrow receives an S3 error into the buffer of the read. If that is too small for it, this is all that it says."""
_PASSING_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
_PASSING_TYPES = {
    *("ConnectionError", "TimeoutError", "IncompleteRead", "gaierror"),  # Python's own; requests and botocore too
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),  # httpx
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("Timeout", "ChunkedEncodingError", "HTTPClientError"),  # requests and botocore
}
"""These errors are known by name, as each file system of fsspec brings a client of its own."""
_PASSING_TEXT = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|AWS Error \w+ \(HTTP status (5\d\d|408|429)\)"
    r"|ExceptionName: (ExpiredToken|TokenRefreshRequired) "
    r"|\(HTTP status 400\) during Head\w+ operation: No response body"  # An expired token, with no body to say so.
    r"|\(HTTP status 400\) during GetObject operation: $"  # The same, if old bytes in the read's buffer spoil the body.
    rf"|{HIDDEN_REPLY}"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
    r"|Azure Error: \[(ServerBusy|InternalError|OperationTimedOut)\]"
    r"|Fail to get a new connection|Error while (sending request|polling for socket|reading from network socket)"
)
"""Arrow gives every failure of a store as a bare OSError, so only its text tells."""


@hiding_secrets()
def with_retries(
    request: Callable[[], Result], failure: str, seconds: float, checks: Sequence[Check] | None = None
) -> Result:
    """Repeats a request through so many seconds of passing failures. A lasting failure is raised at once.

    `failure` begins the messages, as in "s3://bucket/a.parquet cannot be read".
    """

    def pause(state: tenacity.RetryCallState) -> float:
        backoff = tenacity.wait_random_exponential(multiplier=FIRST_PAUSE_SECONDS, max=LONGEST_PAUSE_SECONDS)
        asked = _asked_pause(state.outcome.exception() if state.outcome else None)
        return min(asked + backoff(state), max(seconds - (state.seconds_since_start or 0), 0))

    def describe(state: tenacity.RetryCallState) -> str:
        assert state.outcome
        return f"{failure}: {printable(without_secrets(str(state.outcome.exception()))):.500}".removesuffix(".")

    def warn(state: tenacity.RetryCallState) -> None:
        global _warned_at
        if time.monotonic() - _warned_at >= _QUIET_SECONDS:
            _warned_at, left = time.monotonic(), seconds - (state.seconds_since_start or 0)
            logger.warning("%s. Trying again for another %.0f s.", describe(state), left)

    def give_up(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        raise StorageError(
            f"{describe(state)}. The store has failed for longer than storage.retry_seconds ({seconds:g}). "
            "Nothing is lost: go on when it is back."
        ) from state.outcome.exception()

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_passing),
        stop=tenacity.stop_after_delay(seconds),
        wait=pause,
        sleep=partial(_sleep, checks or current_checks()),
        before_sleep=warn,
        retry_error_callback=give_up,
    )(request)


def is_passing(error: BaseException) -> bool:
    if isinstance(error, RaypipeError) or not isinstance(error, Exception):
        return False
    status = status_of(error) or 0
    return (
        any(kind.__name__ in _PASSING_TYPES for kind in type(error).__mro__)
        or getattr(error, "errno", None) in _PASSING_ERRNOS
        or status >= 500
        or status in (408, 429)
        or bool(_PASSING_TEXT.search(str(error)) and "Looks like the configured region" not in str(error))
        or (error.__cause__ is not None and is_passing(error.__cause__))
    )


def status_of(error: BaseException) -> int | None:
    """The HTTP status of the reply that an error stands for, if there is one."""
    reply = getattr(error, "response", error)
    status = getattr(reply, "status_code", getattr(reply, "status", None))
    return status if isinstance(status, int) else None


def _asked_pause(error: BaseException | None) -> float:
    """The seconds that a reply asks its client to wait. The hub tells them in `RateLimit` once no requests remain."""
    if error is None:
        return 0
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    limit = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    asked = limit or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    return float(asked[1]) if asked else _asked_pause(error.__cause__)


def _sleep(checks: Sequence[Check], seconds: float) -> None:
    until = time.monotonic() + seconds
    while True:
        for check in checks:
            check()
        if (left := until - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.1))
