"""Memory belongs to a tenant and outlives its keys, and the operator reaches every owner's."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from hashlib import sha256

import httpx
import pytest
from remembering import FACTS, QUESTION, outcomes, recalled, send, tell, user

from support import Server, binary, run
from support.server import PATIENCE_SECONDS, environment, eventually

KEYS = [{"key": "a1", "tenant": "acme"}, {"key": "a2", "tenant": "acme"}, {"key": "b1", "tenant": "bolt"}, "lone"]
LOST = sha256(b"lost").hexdigest()
EVERYONE = {"open": 2, LOST: 2, "tenant:acme": 2}


@pytest.fixture(scope="module")
def shared(tiny_llama):
    with Server(tiny_llama, {"server.api_keys": KEYS}, api_key="a1") as server:
        yield server


def using(server, key: str):
    """The server, whose later requests carry this key."""
    server.http.headers["Authorization"] = f"Bearer {key}"
    return server


def memory(data, *args, status=0) -> str:
    done = run("memory", *args, "--data", data)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def owners(data) -> dict[str, int]:
    return {row["owner"]: row["episodes"] for row in json.loads(memory(data, "owners", "--json"))}


def test_the_keys_of_a_tenant_share_its_memory_and_no_other_key_does(shared, namespace):
    tell(using(shared, "a1"), namespace, FACTS[0])
    found = [recalled(send(using(shared, key), namespace, QUESTION)) for key in ["a2", "b1", "lone"]]
    assert found == [FACTS[:1], [], []]


def test_they_share_its_cached_prefixes_too(shared):
    replies = [using(shared, key).complete(list(range(100, 300)), max_tokens=1) for key in ["a1", "a2", "b1"]]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies] == [False, True, False]


def test_a_key_brings_its_memory_to_a_tenant_where_it_outlives_the_key(serve, tiny_llama, tmp_path):
    config = tmp_path / "config.json"

    def configure(*keys):
        (tmp_path / ".draft").write_text(json.dumps({"server": {"api_keys": keys}}))
        (tmp_path / ".draft").replace(config)

    configure("old")
    server = serve(tiny_llama, config=config, api_key="old")
    tell(server, "notes", *FACTS)
    configure({"key": "old", "tenant": "acme"})
    eventually(lambda: "reloaded" in server.logs(), "the config to be read")
    assert owners(server.data_dir) == {"tenant:acme": len(FACTS)} and outcomes(server, "notes") == FACTS

    configure({"key": "new", "tenant": "acme"})
    eventually(lambda: server.http.get("/v1/models").status_code == 401, "the old key to be refused")
    assert recalled(send(using(server, "new"), "notes", QUESTION)) == FACTS[:1]


def test_a_request_that_runs_while_its_key_gets_a_tenant_stores_for_that_tenant(serve, tiny_llama, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"server": {"api_keys": ["old"]}}))
    server = serve(tiny_llama, config=config, api_key="old")

    def body():
        yield b" "
        (tmp_path / ".draft").write_text(json.dumps({"server": {"api_keys": [{"key": "old", "tenant": "acme"}]}}))
        (tmp_path / ".draft").replace(config)
        eventually(lambda: "reloaded" in server.logs(), "the config to be read")
        extra = {"memory": {"namespace": "notes"}}
        yield json.dumps({"messages": [user(FACTS[0])], "max_tokens": 1, "extra": extra}).encode()

    assert server.http.post("/v1/chat/completions", content=body()).json()["extra"]["remembered"] == 2
    assert list(owners(server.data_dir)) == ["tenant:acme"]


def test_forgetting_everything_again_finishes_a_pending_erasure(data):
    memory(data, "forget", "--all", "--tenant", "acme")
    with closing(sqlite3.connect(data / "memory.sqlite", isolation_level=None)) as database:
        database.execute("INSERT INTO erasures DEFAULT VALUES")
        memory(data, "forget", "--all", "--tenant", "acme")
        assert database.execute("SELECT count(*) FROM erasures").fetchone() == (0,)


def test_what_the_operator_moves_or_erases_shows_at_once_in_a_running_server(shared, namespace):
    tell(using(shared, "lone"), namespace, FACTS[0])
    tell(using(shared, "b1"), namespace, FACTS[2])
    assert recalled(send(shared, namespace, QUESTION, write=False)) == []

    memory(shared.data_dir, "move", "--api-key", "lone", "--to-tenant", "bolt")
    assert outcomes(shared, namespace) == [FACTS[0], FACTS[2]]
    found = [recalled(send(using(shared, key), namespace, QUESTION, write=False)) for key in ["lone", "b1"]]
    assert found == [[], FACTS[:1]]

    memory(shared.data_dir, "forget", "--all", "--tenant", "bolt")
    assert recalled(send(shared, namespace, QUESTION, write=False)) == []


@contextmanager
def with_generated_key(model, data):
    """A loopback client of a server that listens on every interface, and so must make itself a key."""
    flags = ["--host", "0.0.0.0", "--port", "0", "--device", "cpu", "--model", model, "--data", data]
    with subprocess.Popen([binary(), "serve", *flags], env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            said = process.stdout.readline() + process.stdout.readline()
            key, port = re.search(r"API key: (\S+)", said)[1], re.search(r"listening on \S+:(\d+)", said)[1]
            options = {"headers": {"Authorization": f"Bearer {key}"}, "timeout": PATIENCE_SECONDS, "trust_env": False}
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client:
                eventually(lambda: client.get("/health").is_success, "the model to load")
                yield client
        finally:
            process.terminate()


def test_a_generated_key_finds_the_memory_of_the_one_before(tiny_llama, tmp_path):
    body = {"messages": [user(FACTS[0])], "max_tokens": 1, "extra": {"memory": {"namespace": "notes"}}}
    with with_generated_key(tiny_llama, tmp_path) as first:
        first.post("/v1/chat/completions", json=body).raise_for_status()
    with with_generated_key(tiny_llama, tmp_path) as second:
        assert second.get("/v1/memory/notes").json()["data"][-1]["outcome"] == FACTS[0]
        assert second.get("/v1/memory/notes", headers=first.headers).status_code == 401
    assert list(owners(tmp_path)) == ["tenant:default"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owners")
    for whose in [["--api-key", ""], ["--api-key", "lost"], ["--tenant", "acme"]]:
        episodes = [{"namespace": name, "outcome": f"The {name} of {whose}."} for name in ["notes", "plans"]]
        (folder / "in.json").write_text(json.dumps(episodes))
        memory(folder, "import", folder / "in.json", *whose)
    return folder


@pytest.fixture
def data(original, tmp_path):
    """A data folder in which each of EVERYONE has two namespaces of one episode."""
    return shutil.copytree(original, tmp_path / "data")


def test_every_owner_is_listed_with_whether_a_request_can_reach_it(data):
    keys = ["--set", f"server.api_keys={json.dumps(KEYS)}"]
    rows = [line.split() for line in memory(data, "owners", *keys).splitlines()[1:]]
    assert rows == [["open", "2", "2", "no"], [LOST, "2", "2", "no"], ["tenant:acme", "2", "2", "yes"]]


@pytest.mark.parametrize("owner", EVERYONE, ids=["open", "key", "tenant"])
def test_any_listed_owner_can_be_read_and_erased_alone(data, owner):
    assert len(memory(data, "export", "--owner", owner).splitlines()) == 2
    assert "forgot 2 episodes" in memory(data, "forget", "--all", "--owner", owner)
    assert owners(data) == {other: 2 for other in EVERYONE if other != owner}


@pytest.mark.parametrize("owner", ["open", LOST], ids=["open", "key"])
def test_a_move_joins_namespaces_of_one_name(data, owner):
    memory(data, "move", "--owner", owner[:8], "--to-tenant", "acme")
    assert owners(data) == {other: 2 for other in EVERYONE if other != owner} | {"tenant:acme": 4}
    held = json.loads(memory(data, "list", "--json", "--tenant", "acme"))
    assert [(each["name"], each["episodes"]) for each in held] == [("notes", 2), ("plans", 2)]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["forget", "--all", "--owner", LOST[:4]], "expected exactly one"),
        (["forget", "--all", "--owner", ""], "expected exactly one"),
        (["forget", "--all", "--tenant", "amce"], "no episodes for the tenant `amce`"),
        (["forget", "--all", "--set", "server.api_keys=[lost, other]"], "pick an owner"),
        (["move", "--tenant", "acme", "--to-tenant", "acme"], "already"),
        (["move", "--api-key", "never", "--to-tenant", "acme"], "no namespaces"),
        (["move", "--owner", "open", "--to-tenant", "a b"], "expected a tenant's name"),
    ],
)
def test_a_command_that_names_no_one_owner_changes_nothing(data, args, cause):
    assert cause in memory(data, *args, status=1)
    assert owners(data) == EVERYONE
