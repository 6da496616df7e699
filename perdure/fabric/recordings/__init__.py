"""Ended runs as test cases: their format, how one is read from the log, and how it answers a new run."""
