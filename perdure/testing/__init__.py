"""For testing agents, and backends."""

from perdure.testing.clock import ManualClock
from perdure.testing.models import FunctionModel, ScriptedModel, call

__all__ = ["FunctionModel", "ManualClock", "ScriptedModel", "call"]
