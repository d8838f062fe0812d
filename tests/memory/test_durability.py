"""The database is the truth: it survives the process, and its index files can be lost."""

import shutil

import pytest
from remembering import FACTS, QUESTION, outcomes, recalled, send, tell, user


@pytest.fixture
def start(serve, tiny_llama, tmp_path):
    """Starts a server, each on the same database."""
    return lambda: serve(tiny_llama, {"memory.path": str(tmp_path / "memory.sqlite")})


def test_a_kill_after_the_reply_loses_nothing(start):
    server = start()
    tell(server, "notes", *FACTS[:3])
    extra = {"memory": {"namespace": "notes"}}
    assert server.stream("/v1/chat/completions", messages=[user(FACTS[3])], max_tokens=1, extra=extra)[-1] == "[DONE]"
    server.process.kill()
    server.process.wait()

    server = start()
    assert outcomes(server, "notes") == FACTS
    assert recalled(send(server, "notes", QUESTION)) == FACTS[:1]


def test_index_files_that_are_corrupt_or_deleted_are_rebuilt(start, tmp_path):
    folder = tmp_path / "memory.sqlite.index"

    def flip_a_byte(file):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 0xFF
        file.write_bytes(data)

    server = start()
    tell(server, "notes", *FACTS)
    assert recalled(send(server, "notes", QUESTION)) == FACTS[:1]
    for damage in [flip_a_byte, lambda file: file.write_bytes(b""), lambda _: shutil.rmtree(folder)]:
        server.stop()
        [file] = folder.glob("*.faiss")
        damage(file)
        server = start()
        assert recalled(send(server, "notes", QUESTION)) == FACTS[:1]
