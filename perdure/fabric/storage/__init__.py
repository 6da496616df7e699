"""The backend as the rest of the fabric uses it: with retries, batched commits and hints."""
