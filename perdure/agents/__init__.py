"""L1: one turn. The model loop, tools and the gate."""
