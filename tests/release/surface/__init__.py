"""The public surface as entries, each a key with its facets. docs/reference/compatibility.md explains them."""
