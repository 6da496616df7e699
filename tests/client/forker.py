"""Forks with a client in use: python -m tests.client.forker URL"""

import ctypes
import gc
import os
import sys
import threading

import perdure

client = perdure.Client(sys.argv[1])


def wait_for(pid):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def children_use_what_they_inherit():
    """Meanwhile a thread of the parent is in the middle of calls."""
    global client
    run = client.start("job", id="parent")
    events = run.events()
    done = threading.Event()

    def read():
        while not done.is_set():
            run.state()

    reader = threading.Thread(target=read)
    reader.start()
    for number in range(3):
        if pid := os.fork():
            wait_for(pid)
            continue
        if number:  # the first child never touches the client
            client.start("job", id=f"child {number}")
            run.signal("hello", number)
            try:
                next(events)
                os._exit(2)
            except perdure.PerdureError as error:
                assert "before a fork" in str(error)
        if number == 2:
            client.close()
        client = run = events = None
        gc.collect()
        sys.exit()  # with all of Python's cleaning up
    assert reader.is_alive()
    done.set()
    reader.join()
    assert next(events).kind == "run.started"
    assert len(run.unread()) == 2


def a_child_outlives_its_parents_client():
    """The parent's close would delete SQLite's write-ahead log, if the child held no lock on it."""
    from_child, to_parent = os.pipe()
    from_parent, to_child = os.pipe()
    if pid := os.fork():
        os.read(from_child, 1)
        client.close()
        os.write(to_child, b".")
        return wait_for(pid)
    client.start("job", id="before the close")
    os.write(to_parent, b".")
    os.read(from_parent, 1)
    client.start("job", id="after the close")
    return os._exit(0)


def a_fork_without_hooks_is_safe_or_refused():
    """As uWSGI's. On SQLite the child would hold no lock, and its commits would be lost."""
    client.runs()
    if pid := ctypes.PyDLL(None).fork():
        return wait_for(pid)
    try:
        client.start("job", id="without hooks")
    except perdure.ConfigError as error:
        os._exit(0 if "lazy-apps" in str(error) else 2)
    return os._exit(0)


def server_processes():
    """The PostgreSQL backends that serve Perdure's connections to this database."""
    if not sys.argv[1].startswith("postgres"):
        return set()
    import psycopg

    with psycopg.connect(sys.argv[1]) as db:
        ours = "datname = current_database() AND query LIKE '%perdure.commit%' AND pid <> pg_backend_pid()"
        return set(db.execute(f"SELECT pid FROM pg_stat_activity WHERE {ours}"))


client.start("job", id="first")
before = server_processes()
assert before or sys.argv[1].startswith("sqlite")
children_use_what_they_inherit()
assert before <= server_processes()
a_fork_without_hooks_is_safe_or_refused()
a_child_outlives_its_parents_client()
