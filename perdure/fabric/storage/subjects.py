"""The subjects of the messages that a run can get."""

from perdure.kernel.runtime import erasure

CANCEL = "cancel"
FORCE = "force"
STEER = erasure.STEER
SIGNAL = "signal:"
CHILD = "child:"
"""The last two are followed by the signal's name, or the child's id."""
SKIPPED = "skipped:"
"""Followed by a signal's name. A run sends itself a signal of the wrong type again, to be a dead letter."""
ENDED = "ended:"
"""Followed by a doubt's id: that attempt is over, and its outcome is unknown."""
RESTORED = "restored"
CAUGHT_UP = "caught up"
"""These begin and end the hold on a run whose database has gone back to an older copy."""
UNPAUSED = "unpaused"
"""A pause has been lifted. It only wakes the run."""
REWOUND = "rewound"
"""It names a rewind of the run, whose log must not change. Nothing ever consumes it."""
