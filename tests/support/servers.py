"""Servers on loopback that a test owns and may break.

    with Postgres() as server:
        ...  # use server.url
        server.restart()

Their methods block: use `asyncio.to_thread` where the event loop must go on meanwhile.
"""

import os
import secrets
import shutil
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import redis

from tests.support import conda
from tests.support.keeper import NOBODY, Keeper
from tests.support.missing import missing
from tests.support.proxy import rerouted

STARTUP_SECONDS = 60
# Root's own cache is closed to nobody, who runs the servers for it.
CACHE = Path("/var/cache/perdure-tests") if NOBODY else conda.CACHE
POSTGRES_SETTINGS = {"max_connections": 300}


def _installed(name):
    try:
        return conda.programs(CACHE / "services", "postgresql", "pgvector", "redis-server") / name
    except (conda.InstallError, OSError) as error:
        reason = str(error)
    return missing(reason)


def _free_port():
    """Below the ports given to outgoing connections, one of which could take it while its server is down."""
    while True:
        port = 20000 + secrets.randbelow(12000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class _Server:
    READY = None  # What it prints once it serves. Unlike an open port, this cannot be another server's.
    FATAL = signal.SIGKILL
    port = None

    def __enter__(self):
        self._program = self._find()
        self._keeper = Keeper()
        try:
            self._prepare()
            self.port = self.port or _free_port()
            self.start()
        except BaseException:
            self._keeper.close()
            raise
        return self

    def __exit__(self, *error):
        self._keeper.close()

    def start(self):
        """Return once it serves, on the same port every time."""
        if self._keeper.running():
            return
        self._keeper.start([self._program, *self._arguments()], self.FATAL)
        deadline = time.monotonic() + STARTUP_SECONDS
        while self.READY not in self.log():
            if not self._keeper.running() or time.monotonic() > deadline:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()[-2000:]}")
            time.sleep(0.01)

    def stop(self):
        """As in a crash."""
        self._keeper.wait(self.FATAL)

    def restart(self):
        self.stop()
        self.start()

    def log(self):
        """What it has printed since it last started."""
        return self._keeper.output()

    def _prepare(self):
        pass


class Postgres(_Server):
    """With pgvector. The role is `postgres`; given a password, it needs it over TCP and the socket alike.

    Other keywords are server settings.
    """

    READY = "database system is ready to accept connections"
    FATAL = signal.SIGQUIT

    def __init__(self, password=None, **settings):
        self.password = password
        self._settings = POSTGRES_SETTINGS | settings

    @property
    def url(self):
        secret = f":{quote(self.password, safe='')}" if self.password else ""
        return f"postgresql://postgres{secret}@127.0.0.1:{self.port}/postgres"

    @property
    def socket_dir(self):
        """The socket's name holds `port`, so a client needs both."""
        return self._keeper.folder

    def stop(self, mode="immediate"):
        """The modes are those of pg_ctl."""
        self._keeper.wait({"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": self.FATAL}[mode])

    def _find(self):
        return _installed("postgres")

    def _prepare(self):
        command = [self._program.with_name("initdb"), "--pgdata=data", "--username=postgres", "--no-sync"]
        command += ["--encoding=UTF8", "--locale=C"]
        if self.password:
            command += ["--auth=scram-sha-256", "--pwfile", self._keeper.write("password", self.password)]
        self._keeper.start(command, self.FATAL)
        if self._keeper.wait():
            raise RuntimeError(f"initdb failed:\n{self.log()[-2000:]}")

    def _arguments(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return ["-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", self.socket_dir, *settings]


class Standby(Postgres):
    """A streaming copy of a running server."""

    READY = "ready to accept"

    def __init__(self, primary, port=None, **settings):
        super().__init__(**settings)
        self.port = port
        self._primary = primary

    def _prepare(self):
        command = [self._program.with_name("pg_basebackup"), "--pgdata=data", "--write-recovery-conf"]
        self._keeper.start([*command, "--checkpoint=fast", "--no-sync", "-d", self._primary.url], self.FATAL)
        if self._keeper.wait():
            raise RuntimeError(f"pg_basebackup failed:\n{self.log()[-2000:]}")


class Redis(_Server):
    """It saves nothing, so it comes back empty."""

    READY = "Ready to accept connections"

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def flush(self):
        with redis.Redis.from_url(self.url) as client:
            client.flushall()

    def _find(self):
        return _installed("redis-server")

    def _arguments(self):
        return ["--bind", "127.0.0.1", "--port", self.port, "--save", ""]


class PgBouncer(_Server):
    """In transaction mode, in front of one database. Other keywords are its settings."""

    READY = "process up"

    def __init__(self, database_url, **settings):
        self._database_url = database_url
        self._settings = settings

    @property
    def url(self):
        return rerouted(self._database_url, self.port)

    def _find(self):
        path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
        return shutil.which("pgbouncer", path=path) or missing("pgbouncer is not installed")

    def _arguments(self):
        target = urlsplit(self._database_url)
        login = [unquote(part or "").replace('"', '""') for part in (target.username, target.password)]
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            "max_client_conn": 300,
            "auth_type": "scram-sha-256" if target.password else "trust",
            "auth_file": self._keeper.write("users", '"{}" "{}"\n'.format(*login)),
        } | self._settings
        lines = ["[databases]", f"* = host={target.hostname} port={target.port or 5432}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        return [self._keeper.write("pgbouncer.ini", "\n".join(lines) + "\n")]
