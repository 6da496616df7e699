"""The parts of `perdure chat`."""
