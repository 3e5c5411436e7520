"""FileStore's file: its two formats, damage, and writers that die."""

import itertools
import os
import resource
import signal
import struct
from pathlib import Path

import pytest

import rankwise as rw
from jobs import Job, raises

# Written by rankwise 0.1.0, with the calls of fill(). Never write it again with a later version.
RELEASED = (Path(__file__).parent / "data" / "filestore-format-1.bin").read_bytes()

KEYS = {
    "checkpoint": b"step-200",
    "clé": b"\0\xff\n",
    "empty": b"",
    "finished": b"-5",
    "leader": b"node-b",
}


def fill(store):
    """Yields after each record."""
    yield store.set("checkpoint", "step-100")
    yield store.multi_set(["clé", "empty", "gone"], [b"\0\xff\n", "", "soon"])
    yield store.add("finished", -5)
    yield store.delete("gone")
    yield store.set("checkpoint", "step-200")
    yield store.compare_set("leader", "", "node-b")


def assert_holds(store, keys):
    assert store.num_keys() == len(keys)
    assert store.multi_get(list(keys), timeout=0) == list(keys.values())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def ends(path):
    """Fills the file. These are the offsets at which its header and its records end."""
    store = rw.FileStore(path)
    return [path.stat().st_size, *(path.stat().st_size for _ in fill(store))]


def assert_refused(path, damaged):
    path.write_bytes(damaged)
    with raises(rw.RendezvousError, str(path), "damaged", "unchanged"):
        rw.FileStore(path)
    assert path.read_bytes() == damaged


def flipped(data, offset, bit):
    return data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


def test_the_file_is_as_the_manual_says(path):
    def numbers(*values):
        return struct.pack(f"<{len(values)}Q", *values)

    def checksum(data):
        value = 0xCBF29CE484222325
        for byte in data:
            value = (value ^ byte) * 0x100000001B3 % 2**64
        return value

    records, chain = [], 0
    for body in (numbers(1) + b"k\1" + numbers(2) + b"17", numbers(1) + b"k\0" + numbers(0)):
        chain = checksum(numbers(chain, len(body), checksum(body)))
        records.append(numbers(len(body), checksum(body), chain) + body)
    latest = numbers(37 + len(records[0]))
    store = rw.FileStore(path)
    store.set("k", "17")
    store.delete("k")
    header = b"rankwise filestore 2\n" + numbers(checksum(latest)) + latest
    assert path.read_bytes() == header + b"".join(records)


def test_every_flipped_bit_is_an_error(path, ends):
    good = path.read_bytes()
    assert_holds(rw.FileStore(path), KEYS)
    for offset, bit in itertools.product(range(len(good)), range(8)):
        assert_refused(path, flipped(good, offset, bit))


def test_other_damage_is_an_error(path, ends):
    good = path.read_bytes()
    header, *records = (good[start:end] for start, end in itertools.pairwise([0, *ends]))
    for damaged in (
        good.replace(b"filestore 2", b"filestore 1"),
        RELEASED.replace(b"filestore 1", b"filestore 2"),
        good + bytes(4096),
        good + records[-1],
        good[: ends[-2]] + bytes(len(records[-1])),
        header + b"".join(records[1:]),
        header + b"".join([*records[:2], *records[3:]]),
        header + b"".join(reversed(records)),
    ):
        assert_refused(path, damaged)


def test_only_the_last_record_may_be_cut_off(path, ends):
    good = path.read_bytes()
    for size in range(1, ends[-2]):
        assert_refused(path, good[:size])
    for size in range(ends[-2], ends[-1]):
        path.write_bytes(good[:size])
        store = rw.FileStore(path)
        assert_holds(store, {key: KEYS[key] for key in KEYS if key != "leader"})
        assert path.read_bytes() == good[:size]
        store.set("leader", "node-b")
        assert path.read_bytes() == good


def test_an_open_store_finds_damage_in_another_processs_record(path, ends):
    store = rw.FileStore(path)
    Job(1).spawn(lambda _: rw.FileStore(path).set("late", "17"))
    damaged = flipped(path.read_bytes(), ends[-1] + 1, 0)
    path.write_bytes(damaged)
    for call in (store.num_keys, lambda: store.get("leader"), lambda: store.set("k", "v")):
        with raises(rw.Error, f"damaged at byte {ends[-1]}"):
            call()
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("remove", [Path.unlink, lambda path: path.rename(f"{path}.old")])
def test_an_open_store_finds_that_its_file_was_replaced(path, remove):
    store = rw.FileStore(path)
    remove(path)
    assert store.add("tickets", 1) == 1
    assert rw.FileStore(path).add("tickets", 1) == 1
    with raises(rw.Error, "replaced"):
        store.add("tickets", 1)


def test_a_file_that_keeps_nothing_is_refused():
    with raises(rw.RendezvousError, "not a regular file"):
        rw.FileStore(os.devnull)


def test_a_write_that_fails_halfway_never_happened(path, ends):
    def body(_):
        store = rw.FileStore(path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (ends[-1] + 100, resource.RLIM_INFINITY))
        with raises(rw.Error, "cannot write"):
            store.set("checkpoint", bytes(1000))
        assert_holds(store, KEYS)

    Job(1).spawn(body)
    assert path.stat().st_size == ends[-1] + 100
    rw.FileStore(path).set("next", "1")
    assert_holds(rw.FileStore(path), {**KEYS, "next": b"1"})


@pytest.mark.parametrize(("start", "keys"), [(b"", {}), (RELEASED, KEYS)], ids=["new", "released"])
def test_processes_share_a_file_of_either_format(path, start, keys):
    path.write_bytes(start)
    assert_holds(rw.FileStore(path), keys)

    def body(_):
        store = rw.FileStore(path)
        return [store.add("tickets", 1) for _ in range(50)]

    assert sorted(itertools.chain(*Job(3).spawn(body))) == list(range(1, 151))
    assert_holds(rw.FileStore(path), {**keys, "tickets": b"150"})


def test_a_damaged_length_in_format_1_is_no_torn_record(path):
    offset = RELEASED.index(b"\n") + 1
    while offset < len(RELEASED):
        for byte, bit in itertools.product(range(8), range(8)):
            assert_refused(path, flipped(RELEASED, offset + byte, bit))
        offset += 8 + struct.unpack_from("<Q", RELEASED, offset)[0]
