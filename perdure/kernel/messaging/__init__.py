"""What reaches a run, and what a run reports."""
