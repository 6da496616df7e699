"""Redis in front of another backend. It holds only copies and hints, so losing it costs speed alone."""

from perdure.infrastructure.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
