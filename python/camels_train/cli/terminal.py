"""Keeps the control characters in users' data from acting on the terminal.

All of standard output passes through `escaped`. Standard error also carries progress bars, which
need such characters, so what we write there goes through `tell`.
"""

import contextlib
import io
import logging
import os
import re
import stat
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import TextIO

import click

from camels_train.report.cells import escaped

# Line breaks and tabs are left out, since a table needs them and they start no escape sequence.
_COMMANDS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def _escaped_lines(text: str) -> str:
    return "\n".join(map(escaped, text.split("\n")))


class _Escaping(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding

    def write(self, text: str) -> int:
        shown = _escaped_lines(text).encode(self.encoding, "backslashreplace")
        self.stream.write(shown.decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        if not self.stream.closed:
            self.stream.flush()


class _EscapedRecord(logging.LogRecord):
    """Libraries log the names of users' files, and some add colours of their own."""

    def getMessage(self) -> str:
        return _escaped_lines(click.unstyle(super().getMessage()).expandtabs())


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Around a command. It covers standard output, warnings, logs and errors."""
    factory = logging.getLogRecordFactory()
    with warnings.catch_warnings(), contextlib.redirect_stdout(_Escaping(sys.stdout)):
        warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
        logging.setLogRecordFactory(_EscapedRecord)
        try:
            yield
        except click.ClickException as error:
            if (message := _escaped_lines(error.format_message())) == error.format_message():
                raise
            kind = click.UsageError if isinstance(error, click.UsageError) else click.ClickException
            raise kind(message) from error
        finally:
            logging.setLogRecordFactory(factory)


def tell(text: str) -> None:
    """Writes a line to standard error."""
    click.echo(_escaped_lines(text), err=True)


def show_crash(_: object, error: BaseException, __: object) -> None:
    """For `sys.excepthook`, since any error's message may quote the data."""
    tell("".join(traceback.format_exception(error)).rstrip())


def is_watched() -> bool:
    """Whether standard output is a terminal."""
    return _standard_output().isatty()


def write_data(parts: Iterable[str]) -> None:
    """A terminal gets it escaped, and a file gets it unchanged, as UTF-8.

    A pipe may end in a terminal, as with `| head`, so it gets no character that commands one.
    """
    has_warned = False
    for text in parts:
        if is_watched():
            sys.stdout.write(text)
            continue
        if not _is_a_file(_standard_output()) and _COMMANDS.search(text):
            if not has_warned:
                tell("Warning: Control characters are spelled out. Write to a file to keep them.")
            text, has_warned = _COMMANDS.sub(lambda found: escaped(found[0]), text), True
        click.echo(text.encode(errors="replace"), _standard_output(), nl=False)


def _is_a_file(stream: TextIO) -> bool:
    try:
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except OSError:  # a stream in memory
        return False


def _standard_output() -> TextIO:
    return sys.stdout.stream if isinstance(sys.stdout, _Escaping) else sys.stdout
