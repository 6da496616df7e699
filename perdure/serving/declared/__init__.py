"""Agents and channels that `perdure.toml` declares."""
