import subprocess
import sys

import pytest

from perdure.testing import BackendConformance


@pytest.mark.every_backend
class TestBackend(BackendConformance):
    """The fixture `backend` gives each kind in turn."""


@pytest.mark.slow
def test_the_suite_can_be_imported_without_pytest():
    code = "import sys; from perdure.testing import BackendConformance; print('pytest' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
