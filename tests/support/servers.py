"""Real servers on loopback: in a thread of this process, or as the command."""

import contextlib
import re
import socket
import threading

import httpx

from camels_train.config.serving import ServeSettings
from camels_train.serving.http import remarks
from camels_train.serving.http.routes import make_app
from camels_train.serving.http.server import make_server
from camels_train.serving.http.service import Service
from support import processes

TOKEN = "a-token-for-the-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


class Client(httpx.Client):
    def __init__(self, url, headers=BEARER):
        super().__init__(base_url=url, headers=headers, trust_env=False, verify=False, timeout=120)

    def ok(self, route, **body):
        response = self.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refused(self, status, route, **body):
        response = self.post(route, json=body)
        assert response.status_code == status, response.text
        return response.json()["detail"]

    def answers(self, inputs, field="label", **options):
        return [
            each[field] for each in self.ok("/predict", inputs=inputs, **options)["predictions"]
        ]


@contextlib.contextmanager
def serving(run, token=TOKEN, is_public=False, model=None, **settings):
    """Gives a client that has the token. ``is_public`` changes the rules, and not the address."""
    defaults = {name: each.default for name, each in ServeSettings.declared().items()}
    service = Service(run, ServeSettings.pick(defaults | settings), bool(token), model)
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    with listener, remarks.routed(), contextlib.closing(service):
        service.load()
        server = make_server(make_app(service, token, is_public))
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def command_serving(run, token_file):
    """Gives the process, and a client with the token from that file."""
    arguments = "serve", run, "--port", 0, "--token-file", token_file
    with processes.start("-m", "camels_train", *arguments) as process:
        try:
            output = ""
            while not (url := re.search(r"http://[\d.:]+", output)):
                output += (line := process.stdout.readline())
                assert line, output
            token = token_file.read_text().strip()
            assert token not in output
            with Client(url[0], {"Authorization": f"Bearer {token}"}) as client:
                yield process, client
        finally:
            process.kill()
