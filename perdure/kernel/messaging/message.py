"""Everything that reaches a run is a message."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Message:
    """`subject` says what in the run it is for, such as one request or the signals of one name.

    `id` is unique in the run's thread. The backend sets `number`, which counts the run's messages from 1.
    """

    id: str
    run_id: str
    subject: str
    data: bytes
    at: float
    number: int = 0
