"""Opening the socket and the run, and serving until a signal comes."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvicorn

from camels_train.config.serving import ServeSettings
from camels_train.errors import UserError
from camels_train.serving.http import remarks, tokens
from camels_train.serving.http.guard import is_loopback
from camels_train.serving.http.routes import make_app
from camels_train.serving.http.service import Service

_HEADERS = [
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("X-Frame-Options", "DENY"),
]


def serve(
    path: Path, settings: ServeSettings, own_encoder: Any, on_note: Callable[[str], None]
) -> None:
    token = tokens.find_token(settings.token_file, on_note)
    if not token and not is_loopback(settings.host):
        raise UserError(
            f"--host {settings.host} is not loopback, so every request needs a token. "
            f"{tokens.HOW_TO_GIVE}"
        )
    with (
        _bound(settings.host, settings.port) as listener,
        remarks.routed(),
        contextlib.closing(Service(path, settings, bool(token), own_encoder)) as service,
    ):
        stage = service.load().stage
        host, port = listener.getsockname()[:2]
        is_public = not is_loopback(host)
        server = make_server(make_app(service, token, is_public))
        listener.listen()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        on_note(f"Serving stage {stage} at {url}, with the OpenAPI page at /docs.")
        if not token:
            on_note(f"It has no token, so it only predicts. {tokens.HOW_TO_GIVE}")
        elif not service.can_change:
            on_note("This is a run of `camels train`, so it only predicts.")
        if is_public:
            on_note("Every request needs the token. Nothing is encrypted: use a proxy with TLS.")
        with contextlib.suppress(KeyboardInterrupt):  # which uvicorn raises once it has stopped
            server.run([listener])


def make_server(app: Any) -> uvicorn.Server:
    """It leaves the program's logging as it is, and logs no request, as a URL may hold anything."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        headers=_HEADERS,
    )
    return uvicorn.Server(config)


@contextlib.contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Bound before the run is loaded, so that a port in use is named at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Unless the protocol is named, asyncio leaves Nagle's algorithm on, and answers wait 40 ms.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
        except OSError as error:
            raise UserError(
                f"Could not listen on {host}, port {port} ({error.strerror}). Choose another "
                "--host or --port."
            ) from error
        yield listener
