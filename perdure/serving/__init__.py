"""L4: the ways in."""
