"""The tenant that is meant where none is named. Its owner runs the deployment."""

from perdure.kernel.core.identity import DEFAULT_TENANT

__all__ = ["DEFAULT_TENANT"]
