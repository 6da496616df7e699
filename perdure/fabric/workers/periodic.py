"""What a worker's periodic jobs share: a round that fails must not end the job."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure.fabric.services import Services
from perdure.fabric.storage.store import logger
from perdure.kernel.core.errors import Unavailable


@contextmanager
def logging_errors(services: Services, problem: str) -> Iterator[None]:
    """Log an error in the block, after the words `problem`, and go on."""
    try:
        yield
    except Unavailable:
        pass  # the worker's claims report that
    except Exception as error:
        logger.error("%s: %s", problem, services.error_text(error))
