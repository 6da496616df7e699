"""The commands. A function's signature is its options, and its docstring is its help."""
