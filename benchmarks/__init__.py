"""One workload on Perdure and its peers. Run `python -m benchmarks`."""

import os

# Set before any peer is imported, so that none sends telemetry.
os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OTEL_SDK_DISABLED="true")
