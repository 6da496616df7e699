"""What users define: agents, workflows and tools, with the model loop and the check on each call."""
