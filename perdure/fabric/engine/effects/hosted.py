"""A provider's hosted tools in a rewind, or in any run beneath one.

The provider runs them inside a model call, so no call can be compared with those of the original (see
`rewound.py`). Nor does the original's log rule any out, as a reply may have been lost. So a model is offered
such a tool only once an owner has approved it for the run, unless the tool is known only to read.
`metering.py` takes the others out of each request.
"""

from functools import partial

from perdure.agents.hosted import acting
from perdure.fabric.engine.effects import rewound
from perdure.fabric.engine.effects.base import Action, BaseEffect
from perdure.kernel.llm.client import LLMRequest

_PROMPT = (
    "This is part of a rewind. The provider runs {name} itself, so its calls cannot be checked, and may "
    "repeat what the original did. Approve to offer it to the model for the rest of this run. "
    "Deny to go on without it."
)


def approval(call: BaseEffect, request: LLMRequest) -> Action | None:
    """The action that asks about the next of the request's tools, or None if each has been decided."""
    for name in acting(request):
        if name not in call.log.progress.hosted_approved:
            return Action(partial(rewound.ask, call, name, {}, _PROMPT.format(name=name)))
    return None
