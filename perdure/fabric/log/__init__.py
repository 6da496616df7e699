"""A run's log: writing it through commits, and what its events add up to."""
