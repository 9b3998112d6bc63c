"""Prints text from files and from the user so that a terminal obeys nothing in it."""

import re

import typer

# Control characters, those that reorder a line, and the surrogates of undecodable file names.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Spell out the characters that a terminal would act on, but for newlines and tabs."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, *, err: bool = False) -> None:
    """Print a line as plain text."""
    typer.echo(plain(text), err=err)
