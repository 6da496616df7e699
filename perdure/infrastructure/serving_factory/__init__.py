"""The one place that turns settings into a wired `Runtime`.

It alone joins the adapters to the layers, and it is all of `infrastructure` that `serving` may import. So it
also hands on the few names of the adapters that `serving` needs.
"""

from perdure.infrastructure.backends import address, copy_database, pending_sql, second_database_note
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.config.errors import KeyPath, merged, nearest
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.config.settings import load as load_settings
from perdure.infrastructure.config.toml_file import PROFILE, ConfigFile
from perdure.infrastructure.extras import EXTRAS, installed, need
from perdure.infrastructure.providers.resolve import resolve
from perdure.infrastructure.sandbox.bubblewrap import Bubblewrap
from perdure.infrastructure.serving_factory.command_line import load, open_backend, rekey_database
from perdure.infrastructure.serving_factory.connecting import App, connect
from perdure.infrastructure.serving_factory.enqueueing import enqueue, enqueue_under
from perdure.infrastructure.serving_factory.evaluating import evaluate
from perdure.infrastructure.serving_factory.parts import open_store
from perdure.infrastructure.serving_factory.running import run
from perdure.infrastructure.wiring.encryption import inspected

__all__ = [
    "EXTRAS",
    "PROFILE",
    "App",
    "Bubblewrap",
    "ConfigFile",
    "KeyPath",
    "Settings",
    "address",
    "connect",
    "copy_database",
    "enqueue",
    "enqueue_under",
    "evaluate",
    "inspected",
    "installed",
    "load",
    "load_settings",
    "merged",
    "nearest",
    "need",
    "open_backend",
    "open_store",
    "pending_sql",
    "plain",
    "rekey_database",
    "resolve",
    "run",
    "second_database_note",
]

plain = JsonCodec(0).plain
"""Any stored value as strict JSON data, with secrets masked."""
