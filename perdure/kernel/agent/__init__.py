"""What an agent is, and the bounds on its runs."""
