"""Adapters for the kernel's Protocols, and the factory that wires them.

- `serving_factory/` builds a runtime, from a backend that `backends.py` opens and the parts in `wiring/`.
- `config/` reads settings.
- `in_memory/`, `sqlite/` and `postgres/` are the backends. `storage/` has what they share, `codec/` the
  format of what they store, and `hints.py` the way that they wake each other's workers.
- `redis/` and `encryption/` each wrap a backend.
- `providers/`, `sandbox/` and `telemetry/` reach models, the shell and OpenTelemetry.
"""
