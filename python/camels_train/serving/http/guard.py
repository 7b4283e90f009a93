"""What every request passes before its body is read."""

import base64
import hmac
import ipaddress
import logging
import traceback
from collections import Counter
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from camels_train.serving.http.tokens import HOW_TO_GIVE

# At once, since each may hold a whole body while it waits. Changes are counted apart, so that a
# queue of them never keeps a prediction out.
MOST_REQUESTS = 128
_READING = ("GET", "HEAD")
_log = logging.getLogger("camels_train.serve")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_addressed_locally(headers: Headers) -> bool:
    """A web page can point its own name at loopback, but that name then stands in ``Host``."""
    if "forwarded" in headers or "x-forwarded-for" in headers:
        return False
    try:
        return is_loopback(urlsplit("//" + headers.get("host", "")).hostname or "")
    except ValueError:
        return False


def _given_token(headers: Headers, is_reading: bool) -> bytes:
    """A browser repeats a password for any page that asks, so that can only read."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    if scheme.lower() == "basic" and is_reading:
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return b""


def _is_a_change(scope: Scope) -> bool:
    return scope["method"] not in _READING and scope["path"] != "/predict"


def refusal(status: int, cause: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": cause}, status, headers)


class Guard:
    """Checks the token, and turns requests away while too many wait."""

    def __init__(self, app: ASGIApp, token: str | None, is_public: bool) -> None:
        self._app, self._token, self._is_public = app, token, is_public
        self._requests: Counter[bool] = Counter()  # by whether they are changes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refused := self._refusal(scope):
            await refused(scope, receive, send)
            return
        is_a_change = _is_a_change(scope)
        self._requests[is_a_change] += 1
        try:
            await self._app(scope, receive, send)
        except Exception as error:  # its message may quote a user's row, so that is not logged
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("A request failed with %s:\n%s", type(error).__name__, frames.rstrip())
            await refusal(500, "The server failed. Its log says where.")(scope, receive, send)
        finally:
            self._requests[is_a_change] -= 1

    def _refusal(self, scope: Scope) -> Response | None:
        headers, is_reading = Headers(scope=scope), scope["method"] in _READING
        given = _given_token(headers, is_reading)
        if not (self._token and hmac.compare_digest(given, self._token.encode())):
            if not self._is_public and not _is_addressed_locally(headers):
                return refusal(403, "Through a proxy or another name, a request needs the token.")
            if self._is_public or _is_a_change(scope):
                return self._lacks_the_token(bool(given), is_reading)
        if self._requests[_is_a_change(scope)] >= MOST_REQUESTS:
            cause = f"The server is busy with {MOST_REQUESTS} requests. Try again."
            return refusal(503, cause, {"Retry-After": "1"})
        return None

    def _lacks_the_token(self, is_wrong: bool, is_reading: bool) -> Response:
        if not self._token:
            return refusal(403, f"This server has no token, so it only predicts. {HOW_TO_GIVE}")
        fault = "The token is wrong." if is_wrong else "This needs the token."
        challenge = 'Basic realm="camels"' if is_reading else "Bearer"
        advice = "Send the header `Authorization: Bearer TOKEN`."
        return refusal(401, f"{fault} {advice}", {"WWW-Authenticate": challenge})
