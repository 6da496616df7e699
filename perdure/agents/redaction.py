"""Keeping this process's secrets out of errors and out of the log.

Each open runtime has a `Redactor`. The log, the gateway's errors and the command line belong to the whole
process, so their text passes through every one that is in use.
"""

import logging
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.secrets import secrets_in, without_secret_fields, without_url_secrets, without_values

OWN_LOGGERS = ("perdure", "perdure.search")
"""A logger's filter does not see the records of its children, so each is named."""


class Redactor:
    """Removes secrets from text.

    `variables` are names and values beside the environment's. `custom` is the user's `redact`.
    """

    def __init__(
        self, variables: Iterable[tuple[str, str]] = (), custom: Callable[[str], str] | None = None
    ) -> None:
        if custom is not None and not callable(custom):
            # The value is not shown, as it may be the very secrets that were to be hidden.
            raise ConfigError("redact= is no function. Give one that takes an error's text and returns it.")
        self._secrets = _secrets_of(variables)
        self._custom = custom

    def without_values(self, text: str) -> str:
        # The environment is read each time, as a program may fetch its secrets after it connects.
        return without_values(text, self._secrets | _secrets_of(os.environ.copy().items()))

    def redact(self, error: BaseException | str) -> str:
        """The error's text without secrets. This never raises."""
        try:
            # The user's function comes between the two. It might change part of a key, which would then
            # not be found, and it may be looking for a whole URL.
            text = self.without_values(str(error))
            text = str(self._custom(text)) if self._custom else text
            return without_secret_fields(without_url_secrets(text))
        except Exception as failure:
            return f"(withheld, because redact or str raised {type(failure).__name__})"

    @contextmanager
    def in_use(self) -> Iterator["Redactor"]:
        _in_use.append(self)
        try:
            yield self
        finally:
            _in_use.remove(self)


def _secrets_of(variables: Iterable[tuple[str, str]]) -> set[str]:
    return {secret for name, value in variables for secret in secrets_in(name, value)}


_in_use: list[Redactor] = []


def _redactors() -> list[Redactor]:
    return list(_in_use) or [Redactor()]


def redacted(error: BaseException | str) -> str:
    """The text of an error that belongs to no one runtime."""
    for redactor in _redactors():
        error = redactor.redact(error)
    return str(error)


def without_secret_values(text: str) -> str:
    """Hide only known secrets. This suits Perdure's own sentences, whose ids may look like URLs."""
    for redactor in _redactors():
        text = redactor.without_values(text)
    return text


def _clean_own_record(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            redacted(each) if isinstance(each, BaseException) else each for each in record.args
        )
    return _clean(record, without_secret_values)


def _clean_library_record(record: logging.LogRecord) -> bool:
    return _clean(record, redacted)


def _clean(record: logging.LogRecord, clean: Callable[[str], str]) -> bool:
    """A record with no secret keeps its template and its exception, by which log services group them."""
    try:
        message = record.getMessage()
        if (cleaned := clean(message)) != message:
            record.msg = cleaned
            record.args = ()
    except Exception as failure:  # logging must never raise into the code that logs
        record.msg = "A message was withheld, because of %s."
        record.args = (type(failure).__name__,)
    if record.exc_info and record.exc_info[1]:
        trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if (cleaned := redacted(trace)) != trace:
            record.exc_info = None
            record.exc_text = cleaned
    return True


def redact_library_logs(*names: str) -> None:
    """Filter the loggers of a library to which Perdure hands secrets."""
    for name in names:
        logging.getLogger(name).addFilter(_clean_library_record)


for _name in OWN_LOGGERS:
    logging.getLogger(_name).addFilter(_clean_own_record)
