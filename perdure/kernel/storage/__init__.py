"""How values and conversations are kept."""
