"""Tenants' spending caps and queues, and the pace at which workers call each model."""
