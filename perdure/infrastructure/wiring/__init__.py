"""Parts that `serving_factory.py` gives to a runtime, other than its backend and its models."""
