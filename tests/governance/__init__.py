import pytest

logic = pytest.mark.parametrize("kind", ["memory"], indirect=True)
"""For a test that uses `connect`, and whose point is not storage."""
