"""Identity, admission and delivery, for every surface."""

from perdure.serving.gateway.errors import Unauthenticated
from perdure.serving.gateway.gateway import Gateway
from perdure.serving.gateway.session import Session
from perdure.serving.gateway.table import METHODS
from perdure.serving.gateway.tokens import Identity

__all__ = ["METHODS", "Gateway", "Identity", "Session", "Unauthenticated"]
