"""A folder of results that are costly to make, shared safely by ranks and by concurrent runs."""

from launcher.data.cache.store import Cache, digest, stamp

__all__ = ["Cache", "digest", "stamp"]
