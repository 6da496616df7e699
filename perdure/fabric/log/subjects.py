"""The subjects of the messages that a run can get."""

CANCEL = "cancel"
FORCE = "force"
STEER = "steer"
SIGNAL = "signal:"
CHILD = "child:"
"""The last two are followed by the signal's name, or the child's id."""
