"""Encryption at rest: a wrapper that seals content on its way to any backend, and opens it on the way back.

A process with no `encryption_key` never imports this package. Read `cipher.py`, `keys.py`, `keyring.py`
and `backend.py`, in that order.
"""
