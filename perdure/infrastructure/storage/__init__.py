"""What the built-in backends share. Start with `rules.py`."""
