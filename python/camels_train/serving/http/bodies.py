"""Reading a request's body within the limits, and saying what is wrong with it."""

import asyncio
from typing import TypeVar

from fastapi import HTTPException, Request
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from camels_train.errors import UserError
from camels_train.serving.http.schemas import Body

SECONDS_TO_SEND = 60
_MOST_FAULTS = 5
_Body = TypeVar("_Body", bound=Body)


class TooLarge(HTTPException):
    """A request exceeds one of the server's limits."""

    def __init__(self, limit: int, unit: str, flag: str) -> None:
        cause = f"The request has over {limit:,} {unit}, which is the limit ({flag})."
        super().__init__(413, f"{cause} Send it in parts.")


async def read(request: Request, most_bytes: int) -> bytes:
    # A page of another site can send this type only with a permission, which we never give.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header `Content-Type: application/json`.")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "Send the body uncompressed, with no Content-Encoding.")
    too_large = TooLarge(most_bytes, "bytes", "--max-body-bytes")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(SECONDS_TO_SEND):
            async for chunk in request.stream():
                content += chunk
                if len(content) > most_bytes:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {SECONDS_TO_SEND} s.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut off.") from None
    return bytes(content)


def parse(content: bytes, schema: type[_Body]) -> _Body:
    """An empty body stands for an empty object."""
    try:
        # Unlike the standard library's, this parser refuses deep nesting and lone surrogates.
        found = from_json(content.decode("utf-8-sig") or "{}", cache_strings=False)
    except UnicodeDecodeError as error:
        raise HTTPException(400, f"The body is not UTF-8, at byte {error.start}.") from None
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise UserError("The body must be a JSON object.")
    fields = [field.alias or name for name, field in schema.model_fields.items()]
    if (unknown := next((name for name in found if name not in fields), None)) is not None:
        raise UserError(
            f"There is no field {unknown[:40]!r}. This route takes: {', '.join(fields) or 'none'}."
        )
    try:
        return schema.model_validate(found)
    except ValidationError as error:
        faults = [
            f"{_place(each['loc'])}: {each['msg'].removeprefix('Value error, ')}."
            for each in error.errors()[:_MOST_FAULTS]
        ]
        raise UserError(" ".join(faults)) from None


def _place(location: tuple[int | str, ...]) -> str:
    return str(location[0]) + "".join(f"[{index}]" for index in location[1:])
