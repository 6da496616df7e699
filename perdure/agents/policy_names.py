"""The names under which policies are recorded. They must be the same in every process that has the code."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from perdure.agents.policies import BlockTools, CapCalls
from perdure.kernel.tools.policy import Policy


def name_of(policy: Policy) -> str:
    """A policy's `name`, or else its qualified name.

    The module is left out, since one file is `__main__` to Python and `app` to `perdure worker app.py`.
    """
    name = getattr(policy, "name", None)
    if isinstance(name, str) and name:
        return name
    if isinstance(policy, partial):
        return name_of(policy.func)
    return str(getattr(policy, "__qualname__", type(policy).__qualname__))


def names_of(policies: Iterable[Policy]) -> set[str]:
    """The names of the policies that apply to one agent.

    A second policy of the same name, as lambdas have, is `name#2`, so that one cannot stand in for two.
    """
    names: set[str] = set()
    distinct: list[Policy] = []
    for policy in policies:
        if isinstance(policy, BlockTools):
            names |= {f"block_tools({tool})" for tool in policy.tools}
        elif isinstance(policy, CapCalls):
            names |= {f"cap_calls({tool})" for tool in policy.tools or [""]}
        elif policy not in distinct:
            distinct.append(policy)
    for name, count in Counter(map(name_of, distinct)).items():
        names |= {name, *(f"{name}#{number}" for number in range(2, count + 1))}
    return names
