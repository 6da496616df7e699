"""Models on the providers' official SDKs, which are imported only when a model is first called."""
