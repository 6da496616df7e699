"""What a backend stores, and the one way to change it."""
