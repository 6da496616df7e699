"""The outside world: a file that takes every line, so that nothing hides a repeat."""

import os
from collections import Counter, defaultdict
from pathlib import Path


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path, self._read = path, 0
        self._lines: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        path.touch()

    def write(self, action: str, order: int, value: str) -> None:
        # One appending write, which SIGKILL cannot cut in two.
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, f"{action} {order} {value}\n".encode())
        finally:
            os.close(file)

    def of(self, action: str, order: int) -> list[str]:
        self._catch_up()
        return self._lines[action, order]

    def count(self, action: str) -> int:
        self._catch_up()
        return self._counts[action]

    def _catch_up(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._read)
            new = file.read()
        whole = new[: new.rfind(b"\n") + 1]
        self._read += len(whole)
        for line in whole.decode().splitlines():
            name, number, value = line.split()
            self._lines[name, int(number)].append(value)
            self._counts[name] += 1

    def audit(self, outputs: dict[int, str | None]) -> tuple[list[int], list[int]]:
        """The orders that were lost, and those that were repeated. A run's output must be its receipt."""
        lost, repeated = [], []
        for order, output in outputs.items():
            receipts, keys = self.of("pay", order), set(self.of("mail", order))
            if output not in receipts or not keys:
                lost.append(order)
            if len(receipts) > 1 or len(keys) > 1:
                repeated.append(order)
        return lost, repeated
