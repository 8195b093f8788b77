"""Reads text as editors and spreadsheets save it, and puts counts into words."""

import re


def decode(content: bytes) -> str:
    """Returns the text of a file's bytes, with plain line ends and spaces. A binary file keeps its NULs."""
    import chardet  # slow to load

    detected = chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) + 1)
    text = content.decode(detected["encoding"] or "utf-8", errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
