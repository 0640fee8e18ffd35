"""A folder of results that are costly to make, shared safely by ranks and by concurrent runs."""

from launcher.data.cache.store import Cache, stamp
from launcher.storage.files import digest

__all__ = ["Cache", "digest", "stamp"]
