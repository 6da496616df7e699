"""A2A, the protocol between agents: the served agents, for other agents to call."""
