"""`Files`: reading a folder, and changing it by plans that a person approves."""
