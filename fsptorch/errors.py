"""What a user can get wrong."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class Error(Exception):
    """Base of every error that a user's input can cause."""


class InputError(Error):
    """An argument, expression or file is not what was expected."""


class UnsuitedError(InputError):
    """The method cannot take this model, though another one can."""


class ModelError(Error):
    """The model is not a valid chemical master equation at a state that it reaches."""


class LimitError(Error):
    """The promised accuracy cannot be reached within the stated limits."""


class LostProcessError(Error):
    """One of the processes that shared the work stopped."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Describe an unknown name, with the nearest known one or else the choices."""
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    text = f'unknown {kind} "{name}".'
    if near := get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f'{text} Did you mean "{by_lower_case[near[0]]}"?'
    if not choices:
        return f"{text} None is declared."
    return f"{text} Known: {', '.join(choices[:20])}{', …' * (len(choices) > 20)}."


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place in front of any error raised inside."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C, while a numba function hands back its arrays, arrives wrapped in a SystemError."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
