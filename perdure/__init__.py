"""Agents that survive crashes, deploys and week-long waits."""
