"""Every sample, kept in a JSON file so that one row can be taken again."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Each version has its own results, and its own environment for the peers."""


class Missing(Exception):
    """A figure was not measured, or one of its samples failed."""


@dataclass
class Results:
    machine: str = ""
    rows: dict[str, dict[str, list[dict[str, Any]]]] = field(default_factory=dict)
    """By row and target. A sample has its figures or `failed`, and the load average."""

    @classmethod
    def read(cls, path: Path) -> "Results":
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def values(self, row: str, target: str, figure: str) -> list[float]:
        samples = self.rows.get(row, {}).get(target)
        if not samples or any(figure not in sample for sample in samples):
            raise Missing(target)
        return [sample[figure] for sample in samples]

    def median(self, row: str, target: str, figure: str) -> float:
        return median(self.values(row, target, figure))

    def medians(self, row: str, figure: str) -> dict[str, float]:
        """Of the targets that have the figure."""
        targets = self.rows.get(row, {}).items()
        having = [target for target, samples in targets if all(figure in sample for sample in samples)]
        return {target: self.median(row, target, figure) for target in having}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def label(target: str) -> str:
    names = {
        "bare": "a bare reader",
        "dbos": "DBOS",
        "langchain": "LangChain",
        "langgraph": "LangGraph",
        "pydantic_ai": "Pydantic AI",
        "openai_agents": "OpenAI Agents",
    }
    name, *rest = target.split("/")
    variant = f" ({rest[1]})" if rest[1:] and rest[1] != "default" else ""
    return names.get(name, name.title()) + variant
