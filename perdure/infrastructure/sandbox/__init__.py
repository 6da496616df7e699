"""Adapters that run shell commands."""
