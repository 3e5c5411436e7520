"""The stores from Python. Their protocol and format have C++ tests."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import rankwise as rw
from jobs import Job, raises


@pytest.fixture(params=["tcp", "file", "prefix"])
def store(request, tmp_path):
    with rw.TCPStore("127.0.0.1", 0, is_server=True) as server:
        client = rw.TCPStore("127.0.0.1", server.port, timeout=timedelta(minutes=1))
        others = {"file": rw.FileStore(tmp_path / "s"), "prefix": rw.PrefixStore("p", client)}
        yield others.get(request.param, client)
        client.close()


def test_calls(store):
    store.set("clé", "é")
    store.multi_set(["a", b"\xff"], [b"\0\xfe", bytearray()])
    assert store.multi_get([b"\xff", "a", "clé"]) == [b"", b"\0\xfe", "é".encode()]
    assert [store.add("n", 2**40), store.add("n", -1)] == [2**40, 2**40 - 1]
    assert [store.compare_set("c", "", v) for v in "xy"] == [b"x", b"x"]
    assert (store.check(["a", "n"]), store.check("absent"), store.num_keys()) == (True, False, 5)
    assert (store.delete("a"), store.delete("a")) == (True, False)
    with raises(rw.TimeoutError, "absent"):
        store.wait(["n", "absent"], timeout=0.02)


def test_bad_input_leaves_the_store_usable(store):
    for call, kind, cause in [
        (lambda: store.set("k" * 8193, ""), ValueError, "8 KiB"),
        (lambda: store.set("k", bytes((64 << 20) + 1)), ValueError, "64 MiB"),
        (lambda: store.set("k", 5), TypeError, "value must be str or bytes"),
        (lambda: store.add("k", 2**63), ValueError, "out of range"),
        (lambda: store.multi_set(["a", "b"], ["x"]), ValueError, "2"),
        (lambda: store.multi_set({"a", "b"}, ["x", "y"]), TypeError, "no order"),
        (lambda: store.multi_set(["a", "b"], {"x", "y"}), TypeError, "no order"),
        (lambda: store.multi_get({"a", "b"}), TypeError, "no order"),
        (lambda: store.get("k", timeout=-1), ValueError, "timeout"),
        (lambda: store.get("k", timeout="5"), TypeError, "timeout"),
    ]:
        with raises(kind, cause):
            call()
    store.set("k", bytes(64 << 20))
    assert (len(store.get("k")), store.num_keys()) == (64 << 20, 1)


def test_a_blocked_get_holds_up_no_set(store):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(store.get, "key")
        with raises(rw.TimeoutError):
            store.get("other", timeout=0.05)
        store.set("key", "value")
        assert waiting.result(60) == b"value"


def test_a_server_that_exits_first_waits_for_its_clients():
    source = """
        rank = int(os.environ["RANK"])
        store = rw.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_server=rank == 0)
        if rank == 0:
            store.wait("here")
        else:
            store.set("here", "")
            time.sleep(0.5)
            print(store.add("late", 1))
    """
    assert Job(2).scripts(source) == [(0, "", ""), (0, "1\n", "")]


def test_a_log_ends_with_the_entry_of_a_client_that_left():
    with rw.TCPStore("127.0.0.1", 0, is_server=True) as server:
        with rw.TCPStore("127.0.0.1", server.port) as client:
            client.post_on_disconnect("news", "gone")
            client.post("news", b"here")
        assert server.multi_get(["news/1", "news/2", "news"]) == [b"here", b"gone", b"2"]
