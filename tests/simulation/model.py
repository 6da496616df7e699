"""A model that follows a script, and tries again whatever it has not seen succeed."""

import json
import re
from collections import defaultdict

from perdure import ModelError, ToolResult
from perdure.testing import call
from tests.simulation.loop import PROCESS
from tests.simulation.tools import ONCE, deed

CHILDREN = ("errand", "relay")
EXTRA_STEPS = 2
"""How many replies it spends on retries alone, once its script has run out."""

_FOUND_DONE = re.compile(r"the earlier \w+\(label=.([\w:]+)[^)]*\) did take effect")


def is_script(message):
    """The engine's warning about a budget comes as a user's message too."""
    return message.role == "user" and message.text.startswith('["')


class Memory:
    """What the thread's messages say of each deed. The model knows nothing else."""

    def __init__(self, messages, asked):
        self.labels = defaultdict(list)
        self.done = set()
        self.keeps_its_words = set()
        """The deeds that only an equal call may retry, as other arguments would ask for something more."""
        deeds = {}
        for index, message in enumerate(messages):
            for each in message.calls:
                [label] = each.arguments.values()
                deeds[each.id] = deed(label)
                self.labels[deed(label)].append(label)
                if index < asked:
                    self.keeps_its_words.add(deed(label))
            for result in message.blocks:
                if isinstance(result, ToolResult):
                    self._hear(deeds[result.call_id], result)

    def _hear(self, deed, result):
        if not result.is_error:
            self.done.add(deed)
        self.done.update(_FOUND_DONE.findall(result.text))
        if "These calls took effect" in result.text:
            self.keeps_its_words.add(deed)

    def next_label(self, deed, rng):
        """None if the deed is not to be tried."""
        labels = self.labels[deed]
        if deed in self.done:
            return None
        if not labels:
            return deed
        if deed in self.keeps_its_words:
            return labels[-1] if len(set(labels)) == 1 else None
        return rng.choice([labels[-1], f"{deed}/reworded {len(labels)}"])


async def reply(messages):
    process = PROCESS.get()
    world = process.world
    asked = max(index for index, message in enumerate(messages) if is_script(message))
    tag, steps = json.loads(messages[asked].text)
    step = sum(message.role == "assistant" for message in messages[asked:])
    world.checks.model_begins(tag, step, messages)
    await process.passing(2)
    if world.strikes("model", 1):
        world.fault("model error")
        raise ModelError("The model is down.", "model_unavailable", retryable=world.rng.random() < 0.9)
    world.checks.served[tag] += 1  # each reply is one output token
    if step >= len(steps) + EXTRA_STEPS:
        return tag
    memory, calls = Memory(messages, asked), []
    for name, planned in (each for calls in steps[: step + 1] for each in calls):
        if label := memory.next_label(planned, world.rng):
            twice = name in (*ONCE, *CHILDREN) and world.rng.random() < 0.1
            calls += [(name, label)] * (1 + twice)
    if not calls and step < len(steps):  # an earlier run of the thread has done all of this step
        calls = [("look", tag)]
    return [call(name, **{"input" if name in CHILDREN else "label": label}) for name, label in calls] or tag
