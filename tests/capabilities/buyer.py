"""A deployment that calls the agent at the URL in `DEPOT`."""

import os

from perdure import Agent
from perdure.capabilities import A2A
from perdure.testing import FunctionModel, call

depot = A2A(os.environ["DEPOT"], headers={"Authorization": "Bearer the-depots-token"})


def reply(messages):
    return messages[-1].blocks[0].text if messages[-1].role == "tool" else call("ask_shipper", message="tea")


buyer = Agent("buyer", model=FunctionModel(reply), augments=[depot])
