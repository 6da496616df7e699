"""Keeping runs alive. The runtime, the worker and replay."""
