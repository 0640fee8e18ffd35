"""Locations that are URLs, such as s3://bucket/run."""

import re
from typing import Any

from launcher.errors import UsageError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(location: object) -> bool:
    return _URL.match(str(location)) is not None


def filesystem(url: str) -> Any:
    """The fsspec file system of `url`. Its endpoint and keys come from the environment."""
    import fsspec

    scheme, _, _ = url.partition("://")
    try:
        return fsspec.filesystem(scheme, use_listings_cache=False)  # a cache would hide other ranks' files
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}.") from None
