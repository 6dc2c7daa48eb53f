"""Remove credentials from URLs before they appear in a message or an output."""

import re

# Query parameters that select a file. Servers give their tokens many names, so all others are removed.
PUBLIC_PARAMETERS = {"id", "file", "filename", "name", "path", "download", "dl", "raw", "ref", "versionid"}
_URL = re.compile(
    r"""(?P<scheme>[a-z][a-z0-9+]+://)([^/\s]*@)?(?P<path>[^\s?]*)(\?(?P<query>[^\s'"]*))?""", re.I
)


def redact_urls(text: str) -> str:
    """Return `text` without the user, the password and the private query parameters of each URL in it."""
    return _URL.sub(_redact_match, text)


def _redact_match(match: re.Match[str]) -> str:
    address = match["scheme"] + match["path"]
    query = match["query"]
    if query is None:
        return address
    if "=" not in query and not match["scheme"].lower().startswith("http"):
        return f"{address}?{query}"  # the wildcard of a glob
    public = [item for item in query.split("&") if item.partition("=")[0].lower() in PUBLIC_PARAMETERS]
    return f"{address}?{'&'.join(public)}" if public else address
