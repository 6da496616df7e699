"""The public surface as entries, each a key with its facets. See docs/reference/compatibility.md."""
