"""`Client`: a runtime with no worker, for code that does not use `await`."""
