"""Whether this code runs for an evaluation, in which nothing real may happen."""

from contextvars import ContextVar

EVALUATING = ContextVar("perdure_evaluating", default=False)
"""True in an evaluation's tasks, and in no others of the process."""
