"""Running huggingface_hub's download of one file, so that the wait can be ended and no secret is shown.

The library blocks, and sleeps through a rate limit. So it runs on a thread that the caller can leave behind.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from shardload.errors import CheckpointError, without_secrets
from shardload.storage import fetching
from shardload.storage.files import File
from shardload.storage.hub import HubClient

_THREAD_NAME = "shardload-download"
_CHECK_SECONDS = 0.1
_CLEAN_UP_SECONDS = 1
_LOGGERS_OF_ADDRESSES = ("huggingface_hub.file_download", "huggingface_hub.utils._http")


class HubDownload:
    """The download of one file of a commit into a cache. With `force`, it replaces the copy that is there."""

    def __init__(self, client: HubClient, commit: str, file: File, cache: Path, force: bool) -> None:
        self._client = client
        self._commit = commit
        self._file = file
        self._cache = cache
        self._force = force
        self._given_up = threading.Event()
        self._outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def run(self, check: Callable[[], None]) -> None:
        """Wait until the file is in the cache. `check` is called meanwhile, and may raise."""
        self._client.check_token()
        for name in _LOGGERS_OF_ADDRESSES:
            logging.getLogger(name).addFilter(_hide_signatures)
        thread = threading.Thread(target=self._work, name=_THREAD_NAME, daemon=True)
        try:
            thread.start()
            error = self._wait(check)
        finally:
            self._given_up.set()
            if thread.is_alive():
                thread.join(_CLEAN_UP_SECONDS)  # the library removes its partial file
        if error is not None:
            raise self._explained(error) from None

    def _wait(self, check: Callable[[], None]) -> BaseException | None:
        while True:
            check()
            with suppress(Empty):
                return self._outcome.get(timeout=_CHECK_SECONDS)

    def _work(self) -> None:
        try:
            self._download()
        except BaseException as error:
            self._outcome.put(error)
        else:
            self._outcome.put(None)

    def _download(self) -> None:
        """The library retries most faults, but not a server's error in answer to the request for the bytes."""
        for failures in range(fetching.ATTEMPTS):
            try:
                hf_hub_download(
                    self._client.repository,
                    self._file.name,
                    revision=self._commit,
                    cache_dir=self._cache,
                    token=self._client.token,
                    force_download=self._force,
                    library_name="shardload",
                    tqdm_class=_stopping_bar(self._given_up),
                )
                return
            except HfHubHTTPError as error:
                is_last = failures + 1 == fetching.ATTEMPTS
                if is_last or error.response.status_code < 500:
                    raise
                if self._given_up.wait(fetching.FIRST_PAUSE_SECONDS * 2**failures):
                    raise

    def _explained(self, error: BaseException) -> BaseException:
        """Return the error to raise. One of the disk stays as it is, and any other loses its secrets."""
        if isinstance(error, OSError) and error.errno is not None:
            return error
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        if isinstance(cause, HfHubHTTPError):
            failure = self._client.failure(cause.response, self._file.path)
            if isinstance(failure, CheckpointError):
                return failure
            reason = str(failure)
        else:
            reason = self._client.redacted(f"{type(cause).__name__}: {cause}").rstrip(".")
        return CheckpointError(
            f"{self._file.path} could not be downloaded: {reason}. Check the network and the server, and try again."
        )


def _stopping_bar(given_up: threading.Event) -> type[tqdm]:
    """Return a progress bar that shows nothing, and stops its transfer once nobody waits for it."""

    class StoppingBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if given_up.is_set():
                raise CheckpointError("The download was given up.")

    return StoppingBar


def _hide_signatures(record: logging.LogRecord) -> bool:
    """The library logs the signed address of a request that it retries."""
    if record.threadName == _THREAD_NAME:
        record.msg, record.args = without_secrets(record.getMessage()), None
    return True
