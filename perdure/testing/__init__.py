"""For testing agents, and backends."""

import sys
from typing import TYPE_CHECKING

from perdure.fabric.evaluation.report import Case, Report
from perdure.fabric.manual_clock import ManualClock
from perdure.fabric.recordings.format import Recording
from perdure.infrastructure.serving_factory import evaluate
from perdure.testing.crashes import crash_test
from perdure.testing.deploys import check_replay
from perdure.testing.evaluating import record
from perdure.testing.models import FunctionModel, ScriptedModel, call
from perdure.testing.overriding import override
from perdure.testing.settling import settle

__all__ = [
    "BackendConformance",
    "Case",
    "FunctionModel",
    "ManualClock",
    "Recording",
    "Report",
    "ScriptedModel",
    "call",
    "check_replay",
    "crash_test",
    "evaluate",
    "override",
    "record",
    "settle",
]

if TYPE_CHECKING:
    from perdure.testing.conformance import BackendConformance
else:

    def __getattr__(name):
        if name != "BackendConformance":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # pytest explains a failed assert only in modules that it was told of before their import.
        if "pytest" in sys.modules and f"{__name__}.conformance" not in sys.modules:
            sys.modules["pytest"].register_assert_rewrite(f"{__name__}.conformance")
        from perdure.testing.conformance import BackendConformance

        return BackendConformance
