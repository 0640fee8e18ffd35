"""The format of a file, by its name."""

from pathlib import Path

# Source code is read as plain text when a glob names it. In a folder it may be a script that made the data.
_CODE = (
    *(".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".cs", ".java", ".kt", ".scala", ".go", ".rs"),
    *(".js", ".jsx", ".ts", ".tsx", ".rb", ".php", ".pl", ".lua", ".jl", ".r", ".hs", ".sh", ".sql", ".tex"),
)
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
}
_TOKENS = (".npy", ".bin")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

KNOWN_NAMES = (
    f"A name must end in one of {' '.join(_FORMATS)}, perhaps followed by .gz, .zst, .bz2 or .xz; "
    f"or, for token ids, in {' or '.join(_TOKENS)}."
)


def unpacked(file: Path) -> Path:
    """Without the suffix of a compression."""
    if file.suffix.lower() in _COMPRESSED:
        return file.with_suffix("")
    return file


def format_of(file: Path) -> str | None:
    """Of a file of records."""
    return "text" if is_code(file) else _FORMATS.get(unpacked(file).suffix.lower())


def is_code(file: Path) -> bool:
    return unpacked(file).suffix.lower() in _CODE


def holds_tokens(file: Path) -> bool:
    return unpacked(file).suffix.lower() in _TOKENS
