"""Other frameworks' agents, run as ours. Each framework has an adapter here, which is loaded when needed."""
