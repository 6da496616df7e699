"""The tenant that is meant where none is named. Its owner runs the deployment."""

DEFAULT_TENANT = "default"
