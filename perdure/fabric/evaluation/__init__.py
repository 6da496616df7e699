"""Running today's code on recorded cases, and saying what has changed."""
