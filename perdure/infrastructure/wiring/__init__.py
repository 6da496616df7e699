"""Parts that `serving_factory/` gives to a runtime, other than its backend and its models."""
