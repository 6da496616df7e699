"""Pydantic AI's agents as guests, through its interface for durable engines."""

from perdure.frameworks.pydantic_ai.adapter import PydanticAIAdapter as adapt

__all__ = ["adapt"]
