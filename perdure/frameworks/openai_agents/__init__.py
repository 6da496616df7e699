"""An agent of OpenAI Agents as a guest.

The SDK's `Runner` runs copies of the user's agents. In a copy, the model, the tools, the instructions and the
guardrails all go through the `GuestContext`.
"""

from perdure.frameworks.openai_agents.adapter import adapt

__all__ = ["adapt"]
