"""The server runs an uploaded guest, so no other user of the machine may change its file."""

from support import ROOT


def test_an_upload_is_writable_by_its_owner_alone_under_any_umask(serve, tiny_llama):
    launcher = ["sh", "-c", 'umask 000 && exec "$@"', "sh"]
    server = serve(tiny_llama, {"server.admin_key": "admin-test-key"}, launcher=launcher)
    guest = (ROOT / "guests/built/controller/default.wasm").read_bytes()
    response = server.http.put("/v1/guests/mine", content=guest, headers={"Authorization": "Bearer admin-test-key"})
    assert response.status_code == 200
    assert (server.guests_dir / "mine.wasm").stat().st_mode & 0o777 == 0o644
