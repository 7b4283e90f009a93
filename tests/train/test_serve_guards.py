"""Who may do what on a real server, and what it says of bad requests."""

import contextlib
import json
import re
import socket
import sys

import numpy as np
import pytest

import camels_train
from camels_train.serving.http import bodies, guard, server, service, tokens
from support.fitted_runs import SMALL, X, Y
from support.servers import BEARER, TOKEN, Client, serving

JSON = {"Content-Type": "application/json"}
CHANGES = ["/learn", "/forget", "/rename", "/undo"]
PAGES = ["/health", "/model", "/docs", "/openapi.json", "/static-offline-docs/swagger-ui.css"]
ROW = X[0].tolist()
ONE = {"inputs": [ROW]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("fitted") / "run"
    camels_train.fit(run, (X[:100], Y[:100]), **SMALL)
    return run


@pytest.fixture(scope="module")
def client(run):
    with serving(run, max_body_bytes=50_000, max_rows=10) as client:
        yield client
        assert client.get("/health").json()["stage"] == 1


@contextlib.contextmanager
def unfinished(client, headers, start=b""):
    """A request whose body never ends. Gives the file that its response comes to."""
    with socket.create_connection((client.base_url.host, client.base_url.port), 30) as connection:
        head = f"POST /predict HTTP/1.1\nHost: localhost\nContent-Type: application/json\n{headers}"
        connection.sendall(f"{head}\n\n".replace("\n", "\r\n").encode() + start)
        with connection.makefile("rb") as response:
            yield response


def test_on_loopback_only_changes_need_the_token(client):
    with Client(client.base_url, {}) as stranger:
        assert {stranger.get(page).status_code for page in PAGES} == {200}
        stranger.ok("/predict", **ONE)
        for route in CHANGES:
            assert "needs the token" in stranger.refused(401, route)
        for wrong in [TOKEN[:-1], TOKEN + "x", "é" * 20]:
            headers = {"Authorization": f"Bearer {wrong}".encode()}
            assert "is wrong" in stranger.post("/undo", json={}, headers=headers).text
        assert stranger.post("/undo", json={}, auth=("me", TOKEN)).status_code == 401


def test_without_a_token_it_only_predicts(run):
    with serving(run, token=None) as client:
        client.ok("/predict", **ONE)
        assert not client.get("/model").json()["can_change"]
        for route in CHANGES:
            assert "--token-file" in client.refused(403, route)
        assert client.post("/undo", json={}, headers={"Authorization": "Bearer"}).status_code == 403


def test_on_another_address_everything_needs_the_token(run):
    with serving(run, is_public=True) as client, Client(client.base_url, {}) as stranger:
        assert {stranger.get(page).status_code for page in [*PAGES, "/unknown"]} == {401}
        for route in ["/predict", *CHANGES]:
            stranger.refused(401, route, **ONE)
        assert {client.get(page).status_code for page in PAGES} == {200}
        assert {stranger.get(page, auth=("", TOKEN)).status_code for page in PAGES} == {200}
        assert stranger.get("/docs", headers={"Authorization": "Basic x"}).status_code == 401
        assert client.post("/predict", json=ONE, headers={"Host": "router.test"}).is_success


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.test"])
def test_another_address_is_not_bound_without_a_token(run, host, monkeypatch):
    monkeypatch.delenv("CAMELS_TOKEN", raising=False)
    monkeypatch.setattr(server, "_bound", None)
    with pytest.raises(ValueError, match="is not loopback, so every request needs a token"):
        camels_train.serve(run, host=host)


def test_a_web_page_can_neither_read_nor_change_it(client):
    with Client(client.base_url, {}) as page:
        for host in ["page.test:8000", "localhost.page.test", "127.0.0.1.page.test", "["]:
            assert page.get("/model", headers={"Host": host}).status_code == 403
            assert page.post("/predict", json=ONE, headers={"Host": host}).status_code == 403
        assert page.get("/model", headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403
        assert page.get("/model", headers={"Host": "[::1]:8000"}).is_success
        assert page.get("/model", headers={"Host": "proxy.test"} | BEARER).is_success
        origin = {"Origin": "http://page.test", "Access-Control-Request-Method": "POST"}
        assert not page.options("/predict", headers=origin).is_success
        assert "access-control-allow-origin" not in page.get("/model", headers=origin).headers
    for route in ["/predict", *CHANGES]:
        for headers in [{}, {"Content-Type": "text/plain"}, JSON | {"Content-Encoding": "gzip"}]:
            assert client.post(route, content=json.dumps(ONE), headers=headers).status_code == 415


def test_the_token_comes_from_a_file_or_the_environment(tmp_path, monkeypatch):
    notes, file = [], tmp_path / "token"
    monkeypatch.delenv("CAMELS_TOKEN", raising=False)
    assert tokens.find_token("", notes.append) is None
    monkeypatch.setenv("CAMELS_TOKEN", TOKEN)
    assert tokens.find_token("", notes.append) == TOKEN
    made = tokens.find_token(str(file), notes.append)
    assert TOKEN != made == tokens.find_token(str(file), notes.append) == file.read_text().strip()
    assert notes == [f"Wrote a new token to {file}."]
    for weak in ["", "hunter2"]:
        file.write_text(weak)
        with pytest.raises(ValueError, match="must have 16 to") as caught:
            tokens.find_token(str(file), notes.append)
        assert "hunter2" not in str(caught.value)
    with pytest.raises(ValueError, match="Could not use the token file"):
        tokens.find_token(str(tmp_path), notes.append)


def test_the_command_says_why_it_cannot_start(run, client, command):
    assert "Could not listen" in command.error(f"serve {run} --port {client.base_url.port}")
    assert "--max-rows must be at least 1" in command.error(f"serve {run} --max-rows 0")
    assert "holds no run" in command.error("serve . --port 0")


def test_a_missing_extra_is_named(run, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "camels-ext[serve] (uvicorn not found)" in command.error(f"serve {run}")


def test_the_openapi_page_has_every_route_and_loads_nothing_from_elsewhere(client):
    links = re.findall(r'(?:src|href)="(.*?)"', client.get("/docs").text)
    assert links
    assert all(link.startswith("/static") and client.get(link).is_success for link in links)
    text = client.get("/openapi.json").text
    paths = json.loads(text)["paths"]
    assert paths.keys() == {"/health", "/model", "/predict", *CHANGES}
    assert all(paths[route]["post"]["security"] for route in CHANGES)
    body = paths["/forget"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert body["properties"].keys() == {"inputs", "labels", "frozen", "class"}
    assert "#/$defs" not in text


def test_the_limits_hold_before_a_body_has_ended(client):
    with unfinished(client, "Content-Length: 50001") as response:
        assert b" 413 " in response.readline()
    with unfinished(
        client, "Transfer-Encoding: chunked", b"ffffff\r\n" + b" " * 50_001
    ) as response:
        assert b" 413 " in response.readline()
    body = json.dumps(ONE).encode()
    assert client.post("/predict", content=body.ljust(50_000), headers=JSON).is_success
    assert "50,000 bytes" in client.post("/predict", content=body.ljust(50_001), headers=JSON).text
    assert "10 inputs" in client.refused(413, "/predict", inputs=[ROW] * 11)


def test_stalled_and_surplus_requests_are_turned_away(client, monkeypatch):
    monkeypatch.setattr(guard, "MOST_REQUESTS", 1)
    monkeypatch.setattr(bodies, "SECONDS_TO_SEND", 2)
    with unfinished(client, "Content-Length: 10\nExpect: 100-continue") as response:
        assert b" 100 " in response.readline()
        assert "busy" in client.refused(503, "/predict", **ONE)
        assert "Nothing can be undone" in client.refused(409, "/undo")  # changes count apart
        assert any(b" 408 " in line for line in response)
    client.ok("/predict", **ONE)


BAD_BODIES = [
    ("/predict", b'{"inputs": [', 400, "not valid JSON: EOF"),
    ("/predict", b'{"inputs": ["\xff"]}', 400, "not UTF-8, at byte 13"),
    ("/predict", b'{"inputs": ["\\ud800"]}', 400, "not valid JSON"),
    ("/predict", b"[" * 40_000, 400, "recursion limit"),
    ("/predict", b'{"inputs": [[%s]]}' % (b"9" * 5000), 400, "number out of range"),
    ("/predict", b'{"inputs": %s}' % (b"[" * 100 + b"]" * 100), 422, "arrays of one shape"),
    ("/predict", b'{"inputs": %s}' % (b"[" * 40 + b"1" + b"]" * 40), 422, "has the shape"),
    ("/predict", [ROW], 422, "must be a JSON object"),
    ("/predict", b"", 422, "inputs: Field required"),
    ("/predict", {"inputs": []}, 422, "at least 1 item"),
    ("/predict", {"inputs": [[]]}, 422, "has the shape (1, 0)"),
    ("/predict", {"inputs": "data.npz"}, 422, "inputs: Input should be a valid list"),
    ("/predict", {"inputs": ["photo.jpg"]}, 422, "takes arrays"),
    ("/predict", {"inputs": [ROW, ROW[1:]]}, 422, "arrays of one shape"),
    ("/predict", {"inputs": [["1", *ROW[1:]]]}, 422, "only numbers"),
    ("/predict", {"inputs": [[None, *ROW[1:]]]}, 422, "only numbers"),
    ("/predict", {"inputs": [ROW[1:]]}, 422, "the model takes (64,)"),
    ("/predict", {"inputs": [[np.nan, *ROW[1:]]]}, 422, "inputs[0, 0] = nan is not finite"),
    ("/predict", {"inputs": [[10**400] * 64]}, 422, "too large"),
    ("/predict", ONE | {"top_k": 0}, 422, "top_k: Input should be greater"),
    ("/predict", ONE | {"reject": np.nan}, 422, "reject: Input should be a finite"),
    ("/learn", {"data": "data.csv"}, 422, "no field 'data'. This route takes: inputs"),
    ("/learn", ONE, 422, "Give labels"),
    ("/learn", ONE | {"labels": [1, 2]}, 422, "1 input and 2 labels"),
    ("/learn", ONE | {"labels": [None]}, 422, "labels[0]: a label must be a string or a number"),
    ("/learn", ONE | {"labels": [np.inf]}, 422, "must be finite"),
    ("/learn", ONE | {"labels": ["x" * 1001]}, 422, "at most 1,000 characters"),
    ("/learn", ONE | {"labels": [""]}, 422, "the label is missing"),
    ("/learn", ONE | {"labels": [1], "weights": [-1]}, 422, "is no weight"),
    ("/learn", ONE | {"labels": [1], "weights": []}, 422, "a number for each"),
    ("/forget", {}, 422, "either the inputs to erase, or a class"),
    ("/forget", {"class": "1", "frozen": True}, 422, "no other field"),
    ("/forget", {"class": "cat"}, 422, "no class 'cat'"),
    ("/rename", {"old": "1", "new": " "}, 422, "needs a name"),
    ("/undo", {"steps": 2}, 422, "no field 'steps'"),
]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"), BAD_BODIES, ids=range(len(BAD_BODIES))
)
def test_a_bad_body_is_told_its_cause(client, route, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = client.post(route, content=content, headers=JSON)
    assert response.status_code == status, response.text
    assert cause in response.json()["detail"]


def test_a_crash_is_logged_without_the_users_data(client, monkeypatch, caplog):
    def crash(model, x, asked):
        raise KeyError(asked.inputs)

    monkeypatch.setattr(service, "answers", crash)
    assert "271828" not in client.refused(500, "/predict", inputs=[[271828] * 64])
    assert "KeyError" in caplog.text
    assert "271828" not in caplog.text
    assert TOKEN not in caplog.text
