"""What a tool is, and what it is told when it runs."""
