"""An agent of LangChain's `create_agent` as a guest.

The graph is built once, with one more middleware. That is the innermost, so the user's own middleware
retries, falls back and edits around calls that are already recorded.
"""

from perdure.frameworks.langchain.adapter import adapt

__all__ = ["adapt"]
