"""Live text between processes. The other hints hold only ids."""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from perdure.infrastructure.encryption import places
from perdure.infrastructure.encryption.cipher import Damaged, encoded
from perdure.infrastructure.encryption.keyring import LiveKeyring
from perdure.infrastructure.encryption.keys import UnknownMark
from perdure.infrastructure.hints import TEXT_PIECE
from perdure.kernel.messaging.hints import Hint, Notifier, TextDelta

_PADDING = 32
"""Live text is padded to a multiple of this, or the lengths of a reply's tokens would give much away."""


@dataclass
class SealedNotifier:
    """Seals live text. It travels in the `take` of a blank delta, because relays join and cut `text`."""

    _inner: Notifier
    _keyring: LiveKeyring

    def send(self, hint: Hint, sender: str) -> None:
        if (delta := hint.delta) is None:
            return self._inner.send(hint, sender)
        cipher = self._keyring.keys.writer(hint.tenant)
        for start in range(0, len(delta.text), TEXT_PIECE):
            text = delta.text[start : start + TEXT_PIECE]
            fields = [delta.step, delta.take, delta.offset + start, text, delta.after]
            plain = encoded(json.dumps(fields, ensure_ascii=False, separators=(",", ":")))
            sealed = cipher.seal(plain + b" " * (-len(plain) % _PADDING), places.live_text(hint.run_id))
            carrier = TextDelta(0, base64.b64encode(sealed).decode(), 0, " ")
            self._inner.send(replace(hint, delta=carrier), sender)
        return None

    def listen(self, listener: str, hear: Callable[[Hint], None]) -> Callable[[], None]:
        def hear_opened(hint: Hint) -> None:
            if hint.delta is None:
                return hear(hint)
            # Hints may be lost. The run's next event brings its whole text, and any newer key.
            with suppress(Damaged, UnknownMark, ValueError, TypeError):
                sealed = base64.b64decode(hint.delta.take)
                plain = self._keyring.keys.open(hint.tenant, sealed, places.live_text(hint.run_id))
                hear(replace(hint, delta=TextDelta(*json.loads(plain))))
            return None

        return self._inner.listen(listener, hear_opened)
