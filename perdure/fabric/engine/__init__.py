"""One run on one worker: its body, its replay and its effects."""
