"""Parse URLs, and keep their credentials out of logs and errors."""

import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_HTTP_SCHEME = re.compile(r"https?://", re.IGNORECASE)
# A password may contain an unescaped slash, space, question mark or at sign. A port number is not a password,
# and in these schemes the name before an at sign is a container.
_CREDENTIALS = re.compile(
    r"""(?<=://) (
        [^/:\[\s]* : (?!\d+[/?\s]|\s) (?:(?!://)[^@\n])* (?:@[^/@\s]*)*
        | (?<!abfs://) (?<!abfss://) (?<!wasb://) (?<!wasbs://) (?<!az://) (?<!oci://) [^/?\s]*
    ) @""",
    re.VERBOSE | re.IGNORECASE,
)
# Spaces and quotes end a URL in a text, unless `key=` follows. YAML may fold a line at a space.
_URL_CHARACTER = r"(?:(?!://)[^?\n]|\n ++(?!\S+:\s|-\s))"
_QUERY_VALUE = r"[^\s'\"]*"
_QUERY = re.compile(
    rf"(https?://[^?#\s]*(?=[?#])|://{_URL_CHARACTER}*(?=\?[\w.%-]+=))"
    rf"[?#]{_QUERY_VALUE}(?:{_URL_CHARACTER}*&[\w.%-]+={_QUERY_VALUE})?",
    re.IGNORECASE,
)
_MAX_NAME_BYTES = 255


def redact(text: str) -> str:
    """Return ``text`` without the user name, password and query string of any URL in it.

    >>> redact("https://ada:secret@example.org/my corpus.txt?token=secret")
    'https://example.org/my corpus.txt'
    """
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def redact_url(url: str) -> str:
    """Return the result of `redact` for one URL, whose query string may contain any character."""
    url = split_credentials(url)[0]
    return re.split("[?#]", url)[0] if is_http(url) else re.split(r"\?[\w.%-]+=", url)[0]


def is_redacted_differently(url: str) -> bool:
    """Return whether release 0.1 may have stored credentials of ``url`` in a manifest."""
    has_query = redact_url(url) != split_credentials(url)[0]
    return redact_url(url) != url and (bool(re.search(r"[\s'\"]", url)) or (has_query and not is_http(url)))


def is_url(location: object) -> bool:
    """Return whether ``location`` is a string that starts with a scheme."""
    return isinstance(location, str) and _SCHEME.match(location) is not None


def is_http(url: str) -> bool:
    """Return whether the scheme of ``url`` is HTTP or HTTPS."""
    return _HTTP_SCHEME.match(url) is not None


def split_credentials(url: str) -> tuple[str, str, str]:
    """Return ``url`` without its user name and password, the user name, and the password."""
    match = _CREDENTIALS.match(url, url.find("://") + 3)
    if match is None:
        return url, "", ""
    user, _, password = match[1].partition(":")
    return url[: match.start()] + url[match.end() :], unquote(user), unquote(password)


def get_file_name(url: str) -> str:
    """Return the last segment of the path of ``url``, as a safe local file name."""
    name = redact_url(url).partition("://")[2].partition("/")[2].rpartition("/")[2]
    name = re.sub(r"[/\\\x00-\x1f]", "_", unquote(name) if is_http(url) else name)
    return name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".") or "download"


def replace_file_name(url: str, name: str) -> str:
    """Return the URL of the file ``name`` in the directory of ``url``, with the same credentials."""
    url = url.partition("#sha256=")[0]
    query_length = len(split_credentials(url)[0]) - len(redact_url(url))
    path, query = url[: len(url) - query_length], url[len(url) - query_length :]
    return f"{path.rpartition('/')[0]}/{quote(name) if is_http(url) and '%' in url else name}{query}"
