"""Spans and figures, made from committed events."""
