"""Chat platforms, each behind the `Channel` Protocol."""
