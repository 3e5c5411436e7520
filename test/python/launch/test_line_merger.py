"""How the launcher merges output, on a clock of the test's own."""

import itertools
import random

import pytest

from rankwise._launch.line_merger import LONGEST_LINE, LineMerger, Source


def merged(steps, **kind):
    """A step is a source's number and its bytes, or seconds that pass."""
    out = []
    lines = LineMerger(out.append, **kind)
    sources = [Source(b"" if kind.get("exact") else b"[%d] " % n, n == 0) for n in range(3)]
    now = 0
    for step in steps:
        if isinstance(step, tuple):
            lines.feed(sources[step[0]], step[1], now)
        else:
            now += step
        lines.tick(now)
    for source in sources:
        lines.end(source)
    return b"".join(out)


@pytest.mark.parametrize("kind", [{}, {"terminal": True}, {"exact": True}])
def test_lines_stay_whole_however_they_are_cut(kind):
    rng = random.Random(1)
    texts = [b"".join(b"%d:%d\xff\n" % (n, i) for i in range(200)) for n in range(3)]
    steps, left = [], list(texts)
    while any(left):
        n, size = rng.randrange(3), rng.randrange(1, 20)
        steps.append((n, left[n][:size]))
        left[n] = left[n][size:]
    lines = merged(steps, **kind).splitlines(keepends=True)
    for n, text in enumerate(texts):
        prefix = b"" if "exact" in kind else b"[%d] " % n
        own = [line.removeprefix(prefix) for line in lines if line.startswith(prefix + b"%d:" % n)]
        assert b"".join(own) == text


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(1, b"a"), 99, (2, b"b\r\n\n"), 1, (1, b"c")], b"[2] b\n[2] \n[1] ac\n"),
        ([(1, b"\r1%"), (1, b"\r2%"), 10, 10, (1, b"\r3%\r4%\n")], b"[1] 2%\n[1] 4%\n"),
        ([(1, b"1%\r"), (1, b"2%\r")], b"[1] 2%\n"),
        ([(1, b"\r50%\r   \r"), (1, b"note\n")], b"[1] note\n"),
        ([(1, b"\r1%\n"), 1, (2, b"b\n\n"), 1, (0, b"c\n")], b"[1] 1%\n[2] b\n[2] \n[0] c\n"),
        ([(0, b"name? "), 1, (0, b"ok\n")], b"[0] name? ok\n"),
        ([(0, b"a"), 1, (1, b"b\n"), (0, b"c\n")], b"[0] a\n[1] b\n[0] ac\n"),
    ],
)
def test_in_a_file(steps, expected):
    assert merged(steps) == expected


def test_on_a_terminal_one_bar_stays_below_the_lines():
    steps = [(1, b"\r1%"), 1, (2, b"\r7%"), 1, (1, b"\r2%"), (0, b"hi\n"), (1, b"\r3%\n")]
    screens = merged(steps, terminal=True).split(b"\r\x1b[K")
    assert screens == [b"[1] 1%", b"[1] 2%", b"[0] hi\n[1] 2%", b"[1] 3%\n[2] 7%\n"]


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_nested_bars_share_a_line(size):
    updates = [[b"\n", b"\n", b"\r%d%%" % n, b"\x1b[A" * 2] for n in range(3)]
    writes = [b"start\n", b"\repoch 1", *itertools.chain(*updates), b"\repoch 2", b"\n", b"end\n"]
    steps = [(1, b"".join(writes[at : at + size])) for at in range(0, len(writes), size)]
    assert merged(steps) == b"[1] start\n[1] epoch 2\n[1] end\n"


def test_exact_changes_no_byte():
    assert merged([(0, b"\r1\r2"), 99, (0, b"\r\n\0")], exact=True) == b"\r1\r2\r\n\0"


def test_an_endless_line_is_not_held():
    long = b"x" * (LONGEST_LINE + 1)
    assert merged([(1, long), (2, b"y\n")]) == b"[1] " + long + b"\n[2] y\n"
