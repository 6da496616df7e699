"""Redis in front of another backend. It holds only copies and hints, so losing it costs speed alone."""

from perdure.infrastructure.extras import need

need("redis", "RedisBackend")

from perdure.infrastructure.redis.backend import RedisBackend  # noqa: E402

__all__ = ["RedisBackend"]
