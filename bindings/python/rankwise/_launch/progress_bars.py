"""Progress bars, which draw a line again after a carriage return.

Nested bars also go down with newlines and come back up. On a shared screen that would erase other
ranks' lines, so all of a rank's bars are put on one line.
"""

import re

_DETOUR = re.compile(rb"\n(\r[^\n]*?)\x1b\[A")
_UP = re.compile(rb"\x1b\[\d*[AF]")


def visible(line: bytes) -> bytes:
    """A line's last state."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def flatten(text: bytes) -> tuple[bytes, bytes]:
    """Takes text from the start of a line. Returns it without detours, and an end in doubt."""
    if b"\x1b[" in text:
        count = 1
        while count:
            text, count = _DETOUR.subn(rb"\1", text)
        text = _UP.sub(b"", text)
    before, newline, rest = text.rpartition(b"\n")
    if not newline or rest[:1] not in (b"", b"\r"):
        return text, b""
    end = len(before.rstrip(b"\n"))
    line = text[text.rfind(b"\n", 0, end) + 1 : end].rstrip(b"\r")
    if line and b"\r" not in line:  # An ordinary line is over with its newline.
        end += 1
    return (text[:end], text[end:]) if b"\n" in text[end:] else (text, b"")
