"""The exit codes, and how an error becomes one."""

import os
import sys
import traceback
from enum import IntEnum

from perdure.agents.redaction import redacted, without_secret_values
from perdure.kernel.core import errors
from perdure.serving.cli.terminal import err, styled


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    PAUSED = 3
    CANCELLED = 4
    NOT_FOUND = 5
    REFUSED = 6
    UNAVAILABLE = 7
    BUG = 70  # EX_SOFTWARE in sysexits.h
    # These are what a shell reports for a process that the signal killed.
    INTERRUPTED = 130
    BROKEN_PIPE = 141
    TERMINATED = 143

    @classmethod
    def of_signal(cls, number: int) -> "Exit":
        return cls(128 + number)  # the shells' convention


_CODES: dict[type[BaseException], Exit] = {
    errors.PerdureError: Exit.FAILED,
    errors.ConfigError: Exit.MISTAKE,
    errors.InvalidInput: Exit.MISTAKE,
    errors.RunCancelled: Exit.CANCELLED,
    errors.RunNotFound: Exit.NOT_FOUND,
    errors.RequestNotFound: Exit.NOT_FOUND,
    errors.AlreadySettled: Exit.REFUSED,
    errors.Conflict: Exit.REFUSED,
    errors.NotAllowed: Exit.REFUSED,
    errors.Refused: Exit.REFUSED,
    errors.RunEnded: Exit.REFUSED,
    errors.ThreadBusy: Exit.REFUSED,
    errors.Unavailable: Exit.UNAVAILABLE,
}


def report(error: BaseException) -> Exit:
    """Tell the user, and give the code to exit with."""
    if isinstance(error, KeyboardInterrupt):
        return Exit.INTERRUPTED
    if isinstance(error, BrokenPipeError):
        # Python flushes once more on its way out, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.BROKEN_PIPE
    if isinstance(error, errors.PerdureError):
        err.say(styled("Error: ", "bold red"), without_secret_values(str(error)))
        return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    err.say(
        redacted("".join(traceback.format_exception(error))), "This is a fault in Perdure. Please report it."
    )
    return Exit.BUG
