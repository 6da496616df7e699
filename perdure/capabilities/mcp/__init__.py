"""The client of the Model Context Protocol. Begin at `augment.py`, and follow a call in `rounds.py`."""
