"""Tenants' spending caps, and estimates of their queues."""
