"""Installs the pinned clients, and runs them so that they talk only to the given server."""

import os
import shutil
import subprocess
from pathlib import Path

from local_server import TOOLS

HOME = TOOLS / "coding-agents"
PATIENCE_SECONDS = 600
CODEX_SETTINGS = [
    "model_provider=ws",
    "model_providers.ws.name=ws-host",
    "model_providers.ws.request_max_retries=0",
    "model_providers.ws.stream_max_retries=0",
    "approval_policy=never",
    # These would reach OpenAI.
    "check_for_update_on_startup=false",
    "analytics.enabled=false",
    "feedback.enabled=false",
    "otel.metrics_exporter=none",
    "features.plugins=false",
    "features.apps=false",
]
Outcome = subprocess.CompletedProcess[str]


def install() -> None:
    here, stamp = Path(__file__).parent, HOME / "installed.json"
    lock = (here / "package-lock.json").read_bytes()
    if stamp.exists() and stamp.read_bytes() == lock:
        return
    if not shutil.which("npm"):
        raise SystemExit("the clients are installed with npm; install Node.js 20 or later")
    HOME.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    for name in ["package.json", "package-lock.json"]:
        shutil.copy(here / name, HOME)
    subprocess.run(["npm", "ci", "--loglevel=error", "--no-audit", "--no-fund"], cwd=HOME, check=True)
    stamp.write_bytes(lock)


def codex(url: str, model: str | None, prompt: str, folder: Path) -> Outcome:
    settings = [*CODEX_SETTINGS, f"model_providers.ws.base_url={url}/v1"]
    flags = ["--skip-git-repo-check", "--sandbox=workspace-write", *(f"--config={each}" for each in settings)]
    return _run("codex", ["exec", *flags, *_naming(model), prompt], {}, folder)


def claude_code(url: str, model: str | None, prompt: str, folder: Path) -> Outcome:
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }
    return _run("claude", ["--print", *_naming(model), prompt], environment, folder)


def _naming(model: str | None) -> list[str]:
    return ["--model", model] if model else []


def _run(program: str, args: list[str], environment: dict[str, str], folder: Path) -> Outcome:
    """With an empty home beside `folder`, and none of the developer's logins, settings or proxies."""
    home = folder.with_name(f"{folder.name}-home")
    home.mkdir()
    return subprocess.run(
        [str(HOME / "node_modules/.bin" / program), *args],
        env={"PATH": os.environ["PATH"], "HOME": str(home)} | environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
