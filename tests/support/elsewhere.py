"""Imports every module of Perdure as if on other systems, and prints each place that fails.

Only Perdure's own code sees the other system: the standard library and the dependencies run as they are.
"""

import builtins
import importlib
import re
import sys
import traceback
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "perdure"

_LINUX_ONLY = {
    "os": r"pidfd_open|P_PIDFD|memfd_create|eventfd|pipe2|fdatasync|posix_f\w+|sched_\w+affinity|unshare"
    r"|setns|\w+xattr|[gs]etres[ug]id|O_(PATH|TMPFILE|DIRECT|NOATIME)|CLONE_\w+|MFD_\w+",
    "select": r"epoll|EPOLL\w+",
    "signal": r"pidfd_send_signal|SIG(PWR|POLL|RTMIN|RTMAX)",
    "socket": r"SO_PEERCRED|TCP_USER_TIMEOUT|AF_NETLINK",
    "time": r"CLOCK_BOOTTIME",
}
_POSIX_ONLY = {
    "asyncio": r"open_unix_connection|start_unix_server",
    "os": r"fork\w*|register_at_fork|killpg|[gs]et(e?[ug]id|sid|pgid|pgrp)|\w?chown|fchmod|mkfifo|uname|nice"
    r"|sysconf|getloadavg|openpty|pread|pwrite|statvfs|fwalk|wait[34]?|WNOHANG|[gs]et_blocking"
    r"|O_(NOFOLLOW|DIRECTORY|NONBLOCK|CLOEXEC|NOCTTY|D?SYNC)",
    "select": r"poll|POLL\w+",
    "signal": r"SIG(KILL|HUP|QUIT|STOP|CONT|TSTP|CHLD|PIPE|ALRM|WINCH|USR[12]|XCPU|XFSZ|BUS|SYS|TRAP)"
    r"|alarm|pause|setitimer|pthread_\w+",
    "socket": r"AF_UNIX|SO_REUSEPORT",
    "time": r"tzset|clock_gettime\w*",
}
_POSIX_MODULES = {"curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "termios", "tty"}


class _Module:
    def __init__(self, real, lacks, differs):
        vars(self).update(differs, _real=real, _lacks=lacks)

    def __getattr__(self, name):
        if any(re.fullmatch(pattern, name) for pattern in self._lacks):
            raise AttributeError(f"no {self._real.__name__}.{name}")
        return getattr(self._real, name)


def _importer(platform, real):
    windows = platform == "win32"
    tables = [_LINUX_ONLY, _POSIX_ONLY] if windows else [_LINUX_ONLY]
    differences = {"sys": {"platform": platform}, "os": {"name": "nt" if windows else "posix"}}

    def importer(name, globals=None, locals=None, fromlist=(), level=0):
        # Extension modules import through this too, with their caller's globals but a list for `fromlist`.
        if isinstance(fromlist, list) or not (globals or {}).get("__name__", "").startswith("perdure"):
            return real(name, globals, locals, fromlist, level)
        if windows and name in _POSIX_MODULES:
            raise ModuleNotFoundError(f"no {name}", name=name)
        module = real(name, globals, locals, fromlist, level)
        lacks = [table[module.__name__] for table in tables if module.__name__ in table]
        differs = differences.get(module.__name__, {})
        if hidden := [each for each in fromlist or () if any(re.fullmatch(one, each) for one in lacks)]:
            raise ImportError(f"no {name}.{hidden[0]}")
        return _Module(module, lacks, differs) if lacks or differs else module

    return importer


def _failures():
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        if parts[-1] == "__main__":
            continue
        try:
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [each for each in frames if Path(each.filename).is_relative_to(PACKAGE)][-1]
            yield f"{Path(place.filename).relative_to(PACKAGE.parent)}:{place.lineno}: {error}"


def main(platforms):
    real = builtins.__import__
    for platform in platforms:
        for name in [name for name in sys.modules if name.partition(".")[0] == "perdure"]:
            del sys.modules[name]
        builtins.__import__ = _importer(platform, real)
        for failure in sorted(set(_failures())):
            print(f"{platform}: {failure}")


if __name__ == "__main__":
    main(sys.argv[1:])
