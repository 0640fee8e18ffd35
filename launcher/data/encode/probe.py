"""Checking a sample of a stream before training, since the rest is read only as the run goes."""

from collections.abc import Iterator

from launcher.data.encode.encoder import Encoder, take
from launcher.data.read.records import Record
from launcher.data.read.sources import Files, Source, ticking
from launcher.data.read.suffixes import format_of
from launcher.storage.remote import is_url

_CHARACTERS = 1 << 20  # checked in all
_RECORD_COST = 128  # characters that a short record counts for
_LOCAL_PLACES, _REMOTE_PLACES = 512, 16  # files that are opened, at most


def probe_stream(source: Source, encoder: Encoder) -> None:
    """Refuse a stream if its leading records would be refused. Files can differ, so each is sampled."""
    places = _places(source)
    share = _CHARACTERS // max(len(places), 1)
    while places:  # each file is closed before the next is opened
        encoder.check(take(ticking(places.pop(0)), share, _RECORD_COST))


def _places(source: Source) -> list[Iterator[Record]]:
    if not isinstance(source, Files):  # the shards of a hub dataset have the same columns
        return [source.read(0)]
    most = _REMOTE_PLACES if is_url(source.name) else _LOCAL_PLACES
    files = [file for file in source.files if format_of(file) != "text"]
    places = [source.read_file(files[number], None) for number in _spread(len(files), most)]
    if files and source.shards > len(source.files):  # a large file can change its layout on the way
        places += map(source.read, _spread(source.shards, most // 8))
    return places


def _spread(count: int, most: int) -> list[int]:
    """Return at most `most` numbers below `count`, evenly spaced, with the first and the last among them."""
    return sorted({step * (count - 1) // (most - 1) for step in range(most)}) if count else []
