"""Keeps a run from repeating the `once` calls that a restored database has forgotten.

`perdure restored` sends each unfinished run a message. While that is unconsumed the run is *held*: each of
its `once` calls is put in doubt, in place of being made. The run may have got several calls further than its
log says, so "done" holds the next call too. Only "retry" shows that it has caught up, and ends the hold.

The database may also have forgotten that a held run started a child, or resumed one. So those children are
held too, and when one of them has caught up, so have its ancestors.
"""

from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.subjects import CAUGHT_UP, RESTORED
from perdure.kernel.messaging.message import Message


def is_held(log: RunLog) -> bool:
    mailbox = log.mailbox
    while hold := mailbox.peek(RESTORED):
        caught_up = log.take(CAUGHT_UP)
        if caught_up is None:
            return True
        while hold and hold.data["restore"] in caught_up["restores"]:
            log.take(RESTORED)
            hold = mailbox.peek(RESTORED)
    return False


def for_child(log: RunLog, child: str) -> tuple[Message, ...]:
    """What to deliver in the commit that starts or resumes the child."""
    hold = log.mailbox.peek(RESTORED) if is_held(log) else None
    return (log.store.message(child, RESTORED, hold.data),) if hold else ()


def release(log: RunLog, doubt_id: str) -> None:
    """A person has said that the call in that doubt was never made."""
    restores = []
    while hold := log.take(RESTORED):
        restores.append(hold["restore"])
    # A detached run is a root, but names its parent, which may make no call of its own to be freed by.
    above = log.run.lineage[:-1] or tuple(filter(None, [log.progress.start.get("parent")]))
    for ancestor in above if restores else ():
        log.send(ancestor, CAUGHT_UP, {"restores": restores}, f"{CAUGHT_UP}:{doubt_id}")
