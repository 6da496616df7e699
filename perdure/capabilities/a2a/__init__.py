"""A remote agent as a tool, over A2A."""
