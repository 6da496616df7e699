"""The public surface as entries, each a key with its facets. docs/compatibility.md explains them."""
