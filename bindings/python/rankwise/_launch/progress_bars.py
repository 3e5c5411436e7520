"""Handles progress bars, which redraw their line after a carriage return.

Nested bars also move the cursor down and back up. On a shared screen that would erase other
ranks' lines, so all of a rank's bars are put on one line.
"""

import re

_NESTED_BAR = re.compile(rb"\n(\r[^\n]*?)\x1b\[A")
_UP = re.compile(rb"\x1b\[\d*[AF]")


def visible(line: bytes) -> bytes:
    """Returns what a terminal shows of the line after its last redraw."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def flatten(text: bytes) -> tuple[bytes, bytes]:
    """Removes the cursor movements from text that begins at the start of a line.

    Returns the result in two parts. The second may be a nested bar that has not yet moved back up.
    """
    if b"\x1b[" in text:
        count = 1
        while count:
            text, count = _NESTED_BAR.subn(rb"\1", text)
        text = _UP.sub(b"", text)
    before, newline, rest = text.rpartition(b"\n")
    if not newline or rest[:1] not in (b"", b"\r"):
        return text, b""
    end = len(before.rstrip(b"\n"))
    line = text[text.rfind(b"\n", 0, end) + 1 : end].rstrip(b"\r")
    if line and b"\r" not in line:  # An ordinary line ends with its newline.
        end += 1
    return (text[:end], text[end:]) if b"\n" in text[end:] else (text, b"")
