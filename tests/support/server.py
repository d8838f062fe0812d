"""A real `ws-host serve` process on a loopback port of its own."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import httpx

from .paths import binary

PATIENCE_SECONDS = 180


def environment(extra: dict[str, str] | None = None) -> dict[str, str]:
    """This process's environment, without the developer's own settings for the server. Training uses this Python."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("WS_HOST_", "RUST_LOG"))}
    return kept | {"WS_PYTHON": sys.executable} | (extra or {})


def run(*args, env: dict[str, str] | None = None, cwd: Path | None = None, timeout: float = PATIENCE_SECONDS):
    """Runs a `ws-host` command to its end and returns the `CompletedProcess`, with text output."""
    command = [binary(), *map(str, args)]
    return subprocess.run(command, env=environment(env), cwd=cwd, capture_output=True, text=True, timeout=timeout)


def eventually(probe: Callable, what: str):
    """Polls until `probe` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def read_events(response: httpx.Response) -> Iterator:
    """The data of each server-sent event: parsed JSON, or the string "[DONE]"."""
    pending = b""
    for received in response.iter_bytes():
        # Not `iter_lines`, which also splits at U+2028 and the like inside JSON strings.
        *lines, pending = (pending + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data = line.removeprefix(b"data:").decode().strip()
                yield data if data == "[DONE]" else json.loads(data)


class Server:
    """Starts on construction. Use it in a `with`, or call `close`.

    `settings` become `--set` arguments, `config` is a file or the content of one, and each of `guests` (a `.wasm`
    file or an `.assets` folder) is copied into a new guests folder. `api_key` is what the clients send.
    `memory_mib` caps the process's writable memory, past which an allocation aborts it. `launcher` is a command that
    ends by becoming the one that follows it.
    """

    def __init__(
        self,
        model: Path | str,
        settings: dict | None = None,
        *,
        config: dict | Path | None = None,
        guests: Iterable[Path] = (),
        api_key: str | None = None,
        env: dict[str, str] | None = None,
        args: Iterable[str] = (),
        wait: bool = True,
        device: str = "cpu",
        port: int = 0,
        memory_mib: int | None = None,
        launcher: Iterable[str | Path] = (),
    ):
        self._folder = Path(tempfile.mkdtemp(prefix="ws-host-test-"))
        self.guests_dir, self.data_dir = self._folder / "guests", self._folder / "data"
        self.guests_dir.mkdir()
        self.data_dir.mkdir()
        for guest in guests:
            (shutil.copytree if guest.is_dir() else shutil.copy)(guest, self.guests_dir / guest.name)

        command = [*launcher, binary(), "serve", "--host", "127.0.0.1", "--port", str(port), "--device", device]
        command += ["--model", model, "--guests", self.guests_dir, "--data", self.data_dir, *args]
        if isinstance(config, dict):
            (self._folder / "config.json").write_text(json.dumps(config))
            config = self._folder / "config.json"
        if config:
            command += ["--config", config]
        # With today's date in its prompt, a gpt-oss would reply differently each day.
        for key, value in ({"model.harmony_date": "2026-01-01"} | (settings or {})).items():
            command += ["--set", f"{key}={json.dumps(value)}"]

        self.api_key = api_key
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(headers=headers, timeout=PATIENCE_SECONDS, trust_env=False)
        with open(self._folder / "stdout", "w") as stdout, open(self._folder / "stderr", "w") as stderr:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=environment(env), cwd=self._folder
            )
        try:
            if memory_mib:
                # Not the address space, of which Wasmtime reserves gigabytes for each guest.
                resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (memory_mib << 20,) * 2)
            self.url = eventually(self._announced_url, "the server to listen")
            self.port = int(self.url.rpartition(":")[2])
            self.http.base_url = self.url
            if wait:
                eventually(self._ready, "/health to answer 200")
        except BaseException:
            self.close()
            raise

    def _check_alive(self):
        assert self.process.poll() is None, f"the server exited with {self.process.returncode}:\n{self.logs()}"

    def _announced_url(self):
        self._check_alive()
        found = re.search(r"^listening on (http://\S+)\n", (self._folder / "stdout").read_text(), re.MULTILINE)
        return found and found[1]

    def _ready(self):
        self._check_alive()
        try:
            response = self.http.get("/health")
        except httpx.TransportError:
            return False  # It is exiting; the next poll reports why.
        assert response.status_code == 200 or response.json()["status"] == "loading", response.text
        return response.status_code == 200

    def logs(self) -> str:
        """Everything written to stderr so far."""
        return (self._folder / "stderr").read_text(errors="replace")

    def save(self, file: Path, text: str):
        """Replaces the config file, and returns once the server has taken it or turned it down."""

        def verdicts():
            return sum(self.logs().count(f"the config was {verdict}") for verdict in ["reloaded", "not reloaded"])

        before, draft = verdicts(), file.with_name(".draft")
        draft.write_text(text)
        draft.replace(file)
        eventually(lambda: verdicts() > before, "the config to be read")

    def stop(self) -> int:
        """Sends SIGTERM, waits, and returns the exit status. The logs stay readable."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def close(self):
        """Stops the server, removes its folders, and fails if any of its threads panicked."""
        self.http.close()
        self.stop()
        logs = self.logs()
        shutil.rmtree(self._folder)
        assert "panicked at" not in logs, logs

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @cached_property
    def model(self) -> str:
        """The served model's name."""
        return self.get("/v1/models")["data"][0]["id"]

    @cached_property
    def openai(self):
        """The stock client, pointed at this server."""
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key or "unused", max_retries=0)

    def get(self, path: str) -> dict:
        return _json_of(self.http.get(path))

    def post(self, path: str, **fields) -> httpx.Response:
        """The response to a generation request, whatever its status."""
        return self.http.post(path, json=self._body(fields))

    def chat(self, messages: str | list[dict], **fields) -> dict:
        """A chat reply, which must be a 200. A string is one user message."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return _json_of(self.post("/v1/chat/completions", messages=messages, **fields))

    def complete(self, prompt, **fields) -> dict:
        """A completion, which must be a 200."""
        return _json_of(self.post("/v1/completions", prompt=prompt, **fields))

    def respond(self, input, **fields) -> dict:
        """A reply from /v1/responses, which must be a 200."""
        return _json_of(self.post("/v1/responses", input=input, **fields))

    def open_stream(self, path: str, **fields):
        """A context manager for a streamed response; leaving it early disconnects."""
        return self.http.stream("POST", path, json=self._body(fields | {"stream": True}))

    def stream(self, path: str, **fields) -> list:
        """Every event of a streamed request, which must be a 200."""
        with self.open_stream(path, **fields) as response:
            assert response.status_code == 200, response.read()
            return list(read_events(response))

    def _body(self, fields: dict) -> dict:
        """Requests are greedy and name the served model, unless they say otherwise."""
        return {"model": self.model, "temperature": 0} | fields


def _json_of(response: httpx.Response) -> dict:
    assert response.status_code == 200, f"{response.status_code}: {response.text}"
    return response.json()
