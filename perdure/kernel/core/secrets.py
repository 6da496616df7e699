"""Finding secrets in text: the values of secret-named variables, and the private parts of URLs.

Errors quote whatever their code had at hand, and Perdure stores them and shows them to models.
Invariants: hiding takes time in proportion to the text, whatever it holds, since every pattern either
has a bounded length or consumes what it scans. Text with no secret in it comes back unchanged.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from urllib.parse import unquote

MASK = "***"

SHORTEST = 6
"""Shorter keys are placeholders or switches, such as "x" and "true". Hiding them would garble messages."""

SHORTEST_PASSWORD = 4
"""People choose passwords, and some choose short ones."""

UNMISTAKABLE = 12
"""So many characters of a secret do not occur in other text by chance."""

LONGEST_ENCODED = 1000
"""A longer value, such as a PEM file, makes a slow pattern. It is found as it is, and by its lines."""

Span = tuple[int, int]

# Names are matched in lower case, with an underscore between their words.
_PASSWORD_NAME = re.compile(r"secret|passw|passphrase|(?<!by)(?<!ask)pass(_|$)|_pwd?$|(^|_)pin$")
_KEY_NAME = re.compile(
    r"keys?\d*(_|$)|api_?key|token(?!iz)|credential|cookie|webhook|connection_?string"
    r"|(^|_)(o?auth|authorization|bearer|creds|dsn|jwt|pat|salt|sig|signature)(_|$)"
)
_ABOUT_A_SECRET = re.compile(
    r"_(file|path|dir|sock|name|user|username|host|domain|region|type|mode|method|provider|backend"
    r"|algorithm|prefix|enabled|ttl|limit|timeout|length)$"
    r"|(auth|token)_(url|uri|endpoint)$|max_(\w+_)?tokens$|public_key$"
)
_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])")
_SWITCHES = frozenset({"true", "false", "none", "null", "enabled", "disabled", "required", "default"})
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]++)=([^\s&;,]+)")
_SEPARATOR = re.compile(r"""[\s,;"']+|\\n""")

# In each of these patterns, the first group is what is hidden. A password may have 4,000 characters, since
# clouds use signed tokens as passwords.
_URL_PASSWORD = re.compile(
    r"""
    :\\?/\\?/ [^\s/:\[]*+ :                 # the user
    (?! \d{1,5} [/?"',)] )                  # a port is no password
    ( (?: (?! :\\?/\\?/ ) \S ){1,4000} ) @  # up to the last @, as people forget to encode them
    """,
    re.VERBOSE,
)
_PRIVATE_PARTS = (
    _URL_PASSWORD,
    re.compile(r"%3[Aa]%2[Ff]%2[Ff](?:(?!%3[Aa]|%2[Ff])\S)*+%3[Aa]((?:(?!%3[Aa]%2[Ff])\S){1,4000})%40"),
    re.compile(r"://([^\s/:@]{20,}+)(?::[^\s/@]*+)?@"),  # so long a user's name is a token
    re.compile(r"""://[^\s?"<>]*+(?:\?([^\s"<>]++))?"""),  # a query
    # Some clients quote only the path and query, and a space in a query would end it early.
    re.compile(r"""(?:[?&#]|%3[Ff])([\w.%\[\]-]{1,64}?(?:=|%3[Dd])[^\s"<>]++)"""),
    re.compile(r"""(?i:password|passwd|pwd)=('[^']{1,200}'|"[^"]{1,200}"|[^\s;.,)][^\s;]*+)"""),
    re.compile(r"(?:Bearer|Basic) ((?=[A-Za-z]*+[\d=_])[\w.~+/=-]{16,}+)"),
)
_CLOSING = "'.,;:)]}`\\"
"""What a sentence or a repr puts after a URL."""

# A field is part of a dict, JSON, a repr or a header. Most fields named "key" or "tokens" hold no secret,
# so fewer names count than for variables.
_CREDENTIAL_FIELD = re.compile(
    r"((api|access|private|signing|encryption)_?key|token|authorization|cookie|credentials?)$"
)
_HARMLESS = _SWITCHES | {f"bearer {MASK}", f"basic {MASK}"}
_FIELD_NAME = re.compile(r"(?<![\w-])[\w-]++")
_FIELD_VALUES = (
    # 'name': 'value' and name='value'. The quotes have backslashes where JSON is inside another string.
    re.compile(r"""(?:\\*+['"]:|=)[ ]?b?(?P<quote>\\*+['"])(?P<value>(?:(?!(?P=quote))(?:\\.|.))*+)"""),
    re.compile(r"""=(?P<value>[^\s,;&'")]++)"""),
    # Name: value. Only what looks like a key counts, so that "Invalid token: expired" stays.
    re.compile(r""": ['"]?(?=[A-Za-z_-]*+\d)(?P<value>[\w.~+/=-]{12,}+)"""),
)

_ENDS_IN_ESCAPE = re.compile(r"(%[0-9A-Fa-f]{2}|\\[nrt])$")


def is_secret_name(name: str) -> bool:
    """Whether a variable, header or option of this name holds a secret."""
    words = _words(name)
    return bool(_PASSWORD_NAME.search(words) or _KEY_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


def _words(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()


@lru_cache(maxsize=4096)  # the environment is looked through at every error
def secrets_in(name: str, value: str) -> frozenset[str]:
    """The secrets in one variable. Whatever its name, it may be a URL or a connection string with some."""
    found = set(_named_secrets(name, value.strip()))
    for option, given in _ASSIGNMENT.findall(value):
        found.update(_named_secrets(option, given), _named_secrets(option, unquote(given)))
    for url in _URL_PASSWORD.finditer(value):
        # A password that is also the user's or the database's name would be given away by the gaps.
        if value.count(url[1]) == 1 or len(url[1]) >= UNMISTAKABLE:
            found.update(_named_secrets("password", url[1]), _named_secrets("password", unquote(url[1])))
    return frozenset(found)


def _named_secrets(name: str, value: str) -> Iterator[str]:
    shortest = SHORTEST_PASSWORD if _PASSWORD_NAME.search(_words(name)) else SHORTEST
    if len(value) < shortest or value.lower() in _SWITCHES or not is_secret_name(name):
        return
    yield value
    # An error may quote one part: a key of a list, the token of "Bearer token", the end of a webhook's URL.
    parts = _SEPARATOR.split(value)
    if "://" in value:
        parts.append(value.partition("://")[2].partition("/")[2].rpartition("/")[2])
    yield from (part for part in parts if len(part) >= UNMISTAKABLE)


def without_values(text: str, secrets: Iterable[str], mask: str = MASK) -> str:
    """The text without these secrets, also where they are URL-encoded, escaped or cut short."""
    return _masked(text, [span for secret in secrets if secret for span in _places(secret, text)], mask)


def without_url_secrets(text: str) -> str:
    """The text without URLs' queries and passwords, or the credentials of a connection string or header."""
    spans = [
        (found.start(1), found.start(1) + len(private))
        for pattern in _PRIVATE_PARTS
        for found in pattern.finditer(text)
        if (private := _without_closing(found))
    ]
    return _masked(text, spans, MASK)


def without_secret_fields(text: str) -> str:
    """The text without what it calls a password or a credential, as in {'api_key': '...'}."""
    spans: list[Span] = []
    position = 0
    while name := _FIELD_NAME.search(text, position):
        position = name.end()
        if not text.startswith(("=", ":", "'", '"', "\\"), position) or not is_secret_field(name[0]):
            continue
        found = next(filter(None, (each.match(text, position) for each in _FIELD_VALUES)), None)
        if found and len(found["value"]) >= SHORTEST_PASSWORD and found["value"].lower() not in _HARMLESS:
            spans.append(found.span("value"))
            position = found.end()
    return _masked(text, spans, MASK)


def is_secret_field(name: str) -> bool:
    words = _words(name)
    return is_secret_name(name) and bool(_PASSWORD_NAME.search(words) or _CREDENTIAL_FIELD.search(words))


def _without_closing(found: re.Match[str]) -> str:
    private = found[1] or ""
    is_delimited = found.end(1) < found.end() or private.startswith(("'", '"'))
    return private if is_delimited else private.rstrip(_CLOSING)


def _places(secret: str, text: str) -> Iterator[Span]:
    # A password such as "test" or "1234" is hidden only where it stands alone, and not in "latest".
    is_weak = len(secret) < SHORTEST or (
        len(secret) < UNMISTAKABLE and (secret.isalpha() or secret.isdigit())
    )
    for pattern in _patterns(secret):
        for found in pattern.finditer(text):
            if not is_weak or _stands_alone(text, *found.span()):
                yield found.span()


def _stands_alone(text: str, start: int, end: int) -> bool:
    before = text[max(start - 3, 0) : start]
    begins = not before[-1:].isalnum() or bool(_ENDS_IN_ESCAPE.search(before))
    return begins and not text[end : end + 1].isalnum()


@lru_cache(maxsize=4096)
def _patterns(secret: str) -> list[re.Pattern[str]]:
    """Several patterns, as `re` finds each one's literal start far faster than one of many alternatives."""
    patterns = {re.escape(secret)}
    if len(secret) <= LONGEST_ENCODED:
        patterns.add("".join(_any_spelling(character, len(list(run))) for character, run in groupby(secret)))
    if len(secret) >= 3 * UNMISTAKABLE and re.fullmatch(r"[\w+/=.-]+", secret):
        # pydantic and others show a long value's two ends, which are most of a key.
        patterns.add(re.escape(secret[:UNMISTAKABLE]) + r"[\w+/=-]{0,100}+(?=\.\.\.)")
        patterns.add(r"\.\.\.[\w+/=-]{0,100}" + re.escape(secret[-UNMISTAKABLE:]))
    return [re.compile(each) for each in patterns]


def _any_spelling(character: str, count: int) -> str:
    """A pattern for `count` of this character. Encoders differ in which characters they leave alone."""
    if character.isascii() and character.isalnum():
        return character * count
    encoded = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="surrogatepass"))
    if character == "\\":  # each repr doubles them
        return rf"(?:\\|(?i:{encoded})){{{count},{4 * count}}}+"
    # An escape's own backslash is optional, as a run of backslashes before it will have taken that too.
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    in_json = "".join(rf"\\?u{unit}" for unit in units)
    spellings = [f"(?i:{encoded}|{in_json})", rf"\\{{0,3}}{re.escape(character)}"]
    blanks = {"\n": r"\\{0,2}n", "\r": r"\\{0,2}r", "\t": r"\\{0,2}t", " ": r"\+"}
    if character in blanks:
        spellings.append(blanks[character])
    return f"(?:{'|'.join(spellings)})" * count


def _masked(text: str, spans: list[Span], mask: str) -> str:
    """Spans that overlap or touch get one mask."""
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not pieces:
            pieces += (text[position:start], mask)
        position = max(position, end)
    return "".join(pieces) + text[position:]
