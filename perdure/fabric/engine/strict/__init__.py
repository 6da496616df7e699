"""The checks that keep a workflow's body from doing what a replay would do again, or differently."""
