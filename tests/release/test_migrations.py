from tests.release.migrations import FILE, checksums


def test_released_migrations_are_unchanged_and_new_ones_are_pinned():
    pinned, current = set(FILE.read_text().splitlines()), set(checksums())
    edited = sorted(line.rpartition(" ")[0] for line in pinned - current)
    assert not edited, f"Databases already have the migrations {edited}. Restore them, and add a new one."
    assert not current - pinned, f"Add to tests/release/{FILE.name}: {sorted(current - pinned)}"
