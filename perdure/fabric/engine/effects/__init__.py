"""The recorded steps that a body can ask for, one kind to a module."""
