"""Claiming runs, and holding their leases."""
