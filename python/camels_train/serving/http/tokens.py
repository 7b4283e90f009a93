"""Where the server's token comes from. No message quotes it."""

import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from camels_train.config.serving import TOKEN_VARIABLE
from camels_train.errors import UserError

HOW_TO_GIVE = f"Give --token-file FILE, which makes a token if need be, or set {TOKEN_VARIABLE}."
_TOKEN = re.compile(r"[!-~]{16,1024}")


def find_token(token_file: str, on_note: Callable[[str], None]) -> str | None:
    if token_file:
        source, token = token_file, _from_file(Path(token_file).expanduser(), on_note)
    elif token := os.environ.get(TOKEN_VARIABLE, ""):
        source = TOKEN_VARIABLE
    else:
        return None
    if not _TOKEN.fullmatch(token := token.strip()):
        raise UserError(
            f"The token in {source} must have 16 to 1,024 ASCII characters, and no spaces."
        )
    return token


def _from_file(path: Path, on_note: Callable[[str], None]) -> str:
    try:
        if not path.exists():
            path.touch(mode=0o600, exist_ok=False)
            path.write_text(secrets.token_urlsafe(32) + "\n")
            on_note(f"Wrote a new token to {path}.")
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"Could not use the token file {path} ({error.strerror}).") from error
