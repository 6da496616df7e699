"""The kernel's records, sealed and opened. Whatever a function here leaves as it is stays readable."""

from collections.abc import Mapping
from dataclasses import fields, replace

from perdure.infrastructure.encryption import places
from perdure.infrastructure.encryption.cipher import NO_CIPHER, Cipher, Damaged
from perdure.infrastructure.encryption.keys import Keys
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.commit import Commit, NewRun
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import RequestRecord, RunRecord
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.graph import Edge
from perdure.kernel.storage.history import Entry
from perdure.kernel.storage.search import Namespace, Passage

_LINK_LENGTH_BYTES = 2
_COMMIT_FIELDS = [(each.name, vars(Commit)[each.name].__set__) for each in fields(Commit)]


def seal_commit(keys: Keys, commit: Commit) -> Commit:
    cipher = keys.writer(commit.tenant)
    run_id = commit.run_id
    sealed: dict[str, object] = {}
    if commit.start:
        sealed["start"] = tuple(_seal_start(cipher, new) for new in commit.start)
    if commit.events:
        sealed["events"] = tuple([seal_entry(cipher, run_id, entry) for entry in commit.events])
    if commit.open:
        sealed["open"] = tuple(
            replace(each, data=cipher.seal(each.data, places.request(each.id))) for each in commit.open
        )
    if commit.close:
        sealed["close"] = tuple(
            replace(each, outcome=cipher.seal(each.outcome, places.outcome(each.request_id)))
            for each in commit.close
        )
    if commit.next and commit.next.reason:
        reason = cipher.seal_text(commit.next.reason, places.reason(run_id))
        sealed["next"] = replace(commit.next, reason=reason)
    if commit.deliver:
        sealed["deliver"] = tuple(
            replace(each, data=cipher.seal(each.data, places.message(each.run_id, each.id, each.subject)))
            for each in commit.deliver
        )
    if commit.shared:
        sealed["shared"] = tuple(seal_slip(keys, each) for each in commit.shared)
    # `replace` would take as long as all the sealing of a usual commit.
    copy = object.__new__(Commit)
    for name, set_field in _COMMIT_FIELDS:
        set_field(copy, sealed[name] if name in sealed else getattr(commit, name))
    return copy


def _seal_start(cipher: Cipher, new: NewRun) -> NewRun:
    attribution = new.attribution and seal_attribution(cipher, new.attribution)
    return replace(new, first=seal_entry(cipher, new.id, new.first), attribution=attribution)


def seal_attribution(cipher: Cipher, attribution: Attribution) -> Attribution:
    """A tag is a bare digest, against which a guess could be checked. Sealing makes it a keyed one."""
    if not attribution.tags:
        return attribution
    return replace(attribution, tags=tuple(cipher.seal_text(tag, places.tag()) for tag in attribution.tags))


def seal_entry(cipher: Cipher, run_id: str, entry: Entry) -> Entry:
    """Seal an event. Its link goes inside, being a hash of the plaintext against which to check a guess."""
    plain = len(entry.link).to_bytes(_LINK_LENGTH_BYTES) + entry.link + entry.data
    data = cipher.seal(plain, places.event(run_id, entry.seq, entry.kind))
    return Entry(entry.seq, entry.kind, entry.at, data, entry.spoken)


def open_entry(keys: Keys, tenant: str, run_id: str, entry: Entry) -> Entry:
    place = places.event(run_id, entry.seq, entry.kind)
    cipher = keys.reader(tenant, entry.data, place)
    if cipher is NO_CIPHER:
        return entry
    plain = cipher.open(entry.data, place)
    data_at = _LINK_LENGTH_BYTES + int.from_bytes(plain[:_LINK_LENGTH_BYTES])
    link = plain[_LINK_LENGTH_BYTES:data_at]
    return Entry(entry.seq, entry.kind, entry.at, plain[data_at:], entry.spoken, link)


def open_entry_or_blank(keys: Keys, tenant: str, run_id: str, entry: Entry) -> Entry:
    """Open an event, or blank it if it is damaged. Readers report a blank one, and `verify` can go on."""
    try:
        return open_entry(keys, tenant, run_id, entry)
    except Damaged:
        return replace(entry, data=b"", link=b"")


def open_run(keys: Keys, run: RunRecord) -> RunRecord:
    if not run.reason:
        return run
    try:
        return run.changed(reason=keys.open_text(run.tenant, run.reason, places.reason(run.id)))
    except Damaged as error:  # one row must not break every listing
        return run.changed(reason=str(error))


def open_message(keys: Keys, tenant: str, message: Message) -> Message:
    place = places.message(message.run_id, message.id, message.subject)
    return replace(message, data=keys.open(tenant, message.data, place))


def open_request(keys: Keys, tenant: str, request: RequestRecord) -> RequestRecord:
    data = keys.open(tenant, request.data, places.request(request.id))
    outcome = request.outcome
    if outcome is not None:
        outcome = keys.open(tenant, outcome, places.outcome(request.id))
    return replace(request, data=data, outcome=outcome)


def seal_slip(keys: Keys, slip: Slip) -> Slip:
    return replace(slip, data=keys.writer(slip.tenant).seal(slip.data, places.slip(slip.shelf, slip.key)))


def open_slip(keys: Keys, slip: Slip) -> Slip:
    return replace(slip, data=keys.open(slip.tenant, slip.data, places.slip(slip.shelf, slip.key)))


def seal_edge(cipher: Cipher, scope: str, edge: Edge) -> Edge:
    return Edge(
        cipher.seal_text(edge.subject, places.name(scope)),
        cipher.seal_text(edge.relation, places.relation(scope, edge.subject, edge.object)),
        cipher.seal_text(edge.object, places.name(scope)),
    )


def open_edge(keys: Keys, tenant: str, scope: str, edge: Edge) -> Edge:
    subject = keys.open_text(tenant, edge.subject, places.name(scope))
    object = keys.open_text(tenant, edge.object, places.name(scope))
    return Edge(
        subject, keys.open_text(tenant, edge.relation, places.relation(scope, subject, object)), object
    )


def seal_metadata(cipher: Cipher, space: Namespace, metadata: Mapping[str, str]) -> dict[str, str]:
    sealed = {}
    for key, value in metadata.items():
        sealed_key = cipher.seal_text(key, places.metadata_key(space.name))
        sealed[sealed_key] = cipher.seal_text(value, places.metadata_value(space.name, key))
    return sealed


def open_metadata(keys: Keys, space: Namespace, metadata: Mapping[str, str]) -> dict[str, str]:
    opened = {}
    for sealed_key, value in metadata.items():
        key = keys.open_text(space.tenant, sealed_key, places.metadata_key(space.name))
        opened[key] = keys.open_text(space.tenant, value, places.metadata_value(space.name, key))
    return opened


def seal_passage(cipher: Cipher, space: Namespace, passage: Passage) -> Passage:
    term_place = places.term(space.name)
    return Passage(
        cipher.seal_text(passage.id, places.passage_id(space.name)),
        cipher.seal_text(passage.text, places.text(space.name, passage.id)),
        seal_metadata(cipher, space, passage.metadata),
        cipher.seal_text(passage.source, places.source(space.name)),
        cipher.seal_text(passage.version, places.version(space.name)),
        {cipher.seal_text(term, term_place): weight for term, weight in passage.terms.items()},
    )


def open_passage(keys: Keys, space: Namespace, passage: Passage) -> Passage:
    """Open a passage, without its terms, which a store need not give back."""
    id = keys.open_text(space.tenant, passage.id, places.passage_id(space.name))
    return Passage(
        id,
        keys.open_text(space.tenant, passage.text, places.text(space.name, id)),
        open_metadata(keys, space, passage.metadata),
        keys.open_text(space.tenant, passage.source, places.source(space.name)),
        keys.open_text(space.tenant, passage.version, places.version(space.name)),
    )
