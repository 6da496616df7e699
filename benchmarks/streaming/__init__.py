"""What a worker really spends: a provider's wire format, a long prompt, and a reader of every delta."""
