"""Whom the service answers. Whatever a header says, every request here goes to 127.0.0.1."""

import pytest

from perdure.errors import PerdureError
from perdure.service import Access, guards, serve
from perdure.service.running import listening
from service.serving import running

TOKEN = "sixteen-letters-or-more"
BODY = {"inputs": [[0.0] * 6]}


def status(client, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return client.post("/predict", json=BODY, headers=named).status_code


def test_another_site_and_a_foreign_host_are_refused(numbers):
    with running(numbers, access=Access(names=["Models.example"])) as client:
        port = client.base_url.port
        for host in ("localhost", f"localhost:{port}", f"[::1]:{port}", "models.example:443"):
            assert status(client, Host=host) == 200
        for host in ("other.example", "localhost.other.example", "192.0.2.1", "[", ""):
            assert status(client, Host=host) == 403
        for origin in (f"http://127.0.0.1:{port}", "https://models.example"):
            assert status(client, Origin=origin) == 200
        for origin in ("https://other.example", "null", f"http://127.0.0.1:{port + 1}"):
            assert status(client, Origin=origin) == 403
        linked = {"Sec-Fetch-Site": "cross-site"}
        assert client.get("/info", headers=linked).status_code == 403
        page = client.get("/", headers=linked)
        assert page.status_code == 200
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "models.example"])
def test_any_other_address_needs_a_token(host):
    with pytest.raises(PerdureError, match="needs a token"):
        Access(host)


@pytest.mark.parametrize("token", ["", "short", "sixteen letters or more", "é" * 16])
def test_a_weak_token_is_refused(token):
    with pytest.raises(PerdureError, match="at least 16"):
        Access(token=token)


def test_a_token_guards_all_but_the_pages_own_files_and_health(numbers):
    with running(numbers, access=Access("0.0.0.0", TOKEN)) as client:  # It listens on 127.0.0.1.
        for route in ("/", "/page/app.js", "/health"):
            assert client.get(route).status_code == 200
        for route in ("/info", "/overview", "/openapi.json", "/pool/labels.csv"):
            assert client.get(route).status_code == 401
        for given in (TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", b"Bearer \xe9"):
            assert status(client, Authorization=given) == 401
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        assert status(client) == status(client, Host="192.0.2.1:8000") == 200
        assert status(client, Host="other.example") == 403


def test_a_forwarded_request_needs_the_token(numbers):
    marks = [{"X-Forwarded-For": "192.0.2.1"}, {"Forwarded": "for=x"}, {"X-Real-IP": "192.0.2.1"}]
    lesson = BODY | {"labels": ["a"]}
    with running(numbers) as client:
        for headers in marks:
            refused = client.post("/learn", json=lesson, headers=headers)
            assert (refused.status_code, "needs the token" in refused.text) == (403, True)
            assert client.get("/health", headers=headers).status_code == 200
    with running(numbers, access=Access(token=TOKEN)) as client:
        assert status(client, **marks[0]) == 401
        assert status(client, **marks[0], Authorization=f"Bearer {TOKEN}") == 200


def test_a_body_past_the_limit_is_refused_however_it_is_sent(numbers, monkeypatch):
    monkeypatch.setattr(guards, "MAX_BODY_BYTES", 1_000)
    with running(numbers) as client:
        for route in ("/predict", "/classes/drop"):
            for content in (b" " * 1_001, iter([b" " * 600] * 2)):
                response = client.post(route, content=content)
                assert response.status_code == 413
                assert "limit" in response.json()["detail"]


def test_the_pages_folder_cannot_be_left(numbers):
    with running(numbers) as client:
        for route in ("/page/%2e%2e/app.py", "/page/..%2fapp.py", "/page/%00", f"/page/{numbers}"):
            assert client.get(route).status_code == 404


def test_a_port_in_use_is_a_plain_error(numbers):
    with listening("127.0.0.1", 0) as taken, pytest.raises(PerdureError, match="Cannot listen"):
        serve(numbers, port=taken.getsockname()[1])
