"""HTTP with a deadline. Every way that an exchange can fail is an exception of its own."""

import http.client
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .tally import Invariant, Violation

Json = dict[str, Any]

PATIENCE_SECONDS = 120.0


class Dropped(Exception):
    """The connection failed or ended early, as it should only if the server was killed."""


class Refused(Exception):
    """The server answered with an error, as a status or in a stream."""

    def __init__(self, error: Json) -> None:
        self.code, self.message = str(error["code"]), str(error["message"])
        super().__init__(f"{self.code}: {self.message}")


@dataclass(frozen=True)
class Client:
    url: str
    admin_key: str = ""
    patience: float = PATIENCE_SECONDS

    def get(self, path: str) -> Any:
        with self._exchange("GET", path) as response:
            return json.load(response)

    def post(self, path: str, body: Json) -> Any:
        with self._exchange("POST", path, json.dumps(body).encode()) as response:
            return json.load(response)

    def put(self, path: str, content: bytes) -> Any:
        with self._exchange("PUT", path, content, {"Authorization": f"Bearer {self.admin_key}"}) as response:
            return json.load(response)

    @contextmanager
    def stream(self, path: str, body: Json) -> Iterator[Iterator[Json]]:
        """Gives a request's events. Leaving before the last one disconnects."""
        with self._exchange("POST", path, json.dumps(body | {"stream": True}).encode()) as response:
            yield self._events(response)

    def wait_for(self, what: str, probe: Callable[[], object]) -> None:
        """Polls until `probe` gives something true."""
        deadline = time.monotonic() + self.patience
        while not probe():
            if time.monotonic() > deadline:
                raise self._hang(what)
            time.sleep(0.05)

    def _hang(self, what: str) -> Violation:
        return Violation(Invariant.NO_HANG, f"waited {self.patience:g} s for {what}")

    @contextmanager
    def _exchange(
        self, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=self.patience)) as connection:
                connection.request(method, path, body, {"Content-Type": "application/json"} | (headers or {}))
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise Refused(json.load(response)["error"])
                    yield response
        except TimeoutError as error:
            raise self._hang(f"{method} {path}") from error
        except (OSError, http.client.HTTPException) as error:
            raise Dropped(f"{method} {path}: {error!r}") from error

    def _events(self, response: http.client.HTTPResponse) -> Iterator[Json]:
        # A stalled stream still sends comments, so the socket's timeout would never fire.
        deadline = time.monotonic() + self.patience
        while (line := response.readline()).endswith(b"\n"):
            if time.monotonic() > deadline:
                raise self._hang("a stream to end")
            if line.strip() == b"data: [DONE]":
                return
            if line.startswith(b"data:"):
                event = json.loads(line.removeprefix(b"data:"))
                if event.get("error") or event.get("type") == "error":
                    raise Refused(event.get("error") or event)
                yield event
                if event.get("type") in ("response.completed", "response.incomplete"):
                    return
        raise Dropped("a stream ended before its last event")
