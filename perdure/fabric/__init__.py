"""L3: keeping runs alive. The runtime, the worker and replay."""
