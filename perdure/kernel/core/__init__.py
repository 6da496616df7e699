"""Content, identities, usage and errors."""
