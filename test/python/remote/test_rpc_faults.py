import builtins
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from hosts import Network
from jobs import Job, Launched, die, eventually, freeze, raises
from marks import needs_hosts
from rankwise import rpc
from sessions import stopped
from strangers import listening_ports, send_a_trap


def test_a_dead_callee_fails_its_futures_and_the_others_go_on(backend):
    def body(group):
        rpc.init_rpc(f"w{group.rank}")
        if group.rank == 0:
            futures = [rpc.rpc_async("w1", time.sleep, (60,)), rpc.rpc_async("w1", die)]
            # Handlers run side by side, so a short call could be answered before the death.
            for future in [*futures, rpc.rpc_async("w1", time.sleep, (60,))]:
                with raises(rw.PeerLostError, '"w1"', ranks=[1]):
                    future.result()
            late = rpc.rpc_async("w1", print)
            with raises(rw.PeerLostError, '"w1"', ranks=[1]):
                late.result()
            # The other survivor is in join_rpc, and goes on serving.
            time.sleep(0.2)
            with raises(rw.PeerLostError, '"w1"', ranks=[1]):
                rpc.rpc_sync("w2", lambda: rpc.rpc_async("w1", print).result())
        with raises(rw.PeerLostError, '"w1"', ranks=[1]):
            rpc.join_rpc()
        with raises(rw.Error, "not running"):
            rpc.worker_names()

    Launched(3, backend).run(body, killed=[1])


def test_a_frozen_callee_is_lost_even_in_the_middle_of_a_large_message():
    def body(group):
        pids = group.all_gather_object(os.getpid())
        rpc.init_rpc(f"w{group.rank}")
        if group.rank == 1:
            time.sleep(60)
        with raises(rw.TimeoutError, ranks=[1]):
            # The signal may stop the handler's thread only after a while.
            rpc.rpc_sync("w1", lambda: (freeze(), time.sleep(60)), timeout=0.1)
        eventually(lambda: Path(f"/proc/{pids[1]}/stat").read_text().split()[2] == "T")
        with raises(rw.TimeoutError, ranks=[1]):
            rpc.rpc_sync("w1", len, (np.zeros(8 << 20),), timeout=0.1)
        with raises(rw.PeerLostError, "no heartbeat", ranks=[1]):
            rpc.rpc_sync("w1", len, (np.zeros(8 << 20),))
        os.kill(pids[1], signal.SIGKILL)

    Job(2, RANKWISE_HEARTBEAT_TIMEOUT="2").run(body, killed=[1])


@pytest.mark.parametrize("cause", ["timeout", "interrupt"])
def test_a_call_whose_caller_gave_up_in_mid_send_is_not_run_on_changed_arguments(cause):
    def note(x):
        builtins.seen.append(np.unique(x).tolist())

    def body(group):
        builtins.seen = []
        pids = group.all_gather_object(os.getpid())
        with rpc.init_rpc(f"w{group.rank}"):
            if group.rank == 0:
                x = np.zeros(64 << 20, np.uint8)  # It is more than the sockets hold.
                rpc.rpc_sync("w1", note, (x[:1],))
                with stopped(pids[1]):
                    if cause == "timeout":
                        with raises(rw.TimeoutError):
                            rpc.rpc_async("w1", note, (x,), timeout=0.1).result()
                    else:
                        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                        with raises(KeyboardInterrupt):
                            rpc.rpc_sync("w1", note, (x,))
                    x[:] = 1
                rpc.rpc_sync("w1", note, (x,))
        return builtins.seen

    assert Job(2).run(body) == [[], [[0], [1]]]


def test_a_worker_that_leaves_by_an_exception_holds_nobody_up():
    def body(group):
        expected = [raises(rw.PeerLostError, '"w1"', ranks=[1]), raises(KeyError)][group.rank]
        with expected, rpc.init_rpc(f"w{group.rank}"):
            if group.rank == 1:
                pending = rpc.rpc_async("w0", time.sleep, (0.3,))
                raise KeyError
        assert group.rank == 0 or isinstance(pending.exception(), rw.AbortedError)
        assert group.all_reduce(1) == 2

    Job(2).run(body)


def test_sync_with_a_timeout_names_who_is_busy():
    def body(group):
        rpc.init_rpc(f"w{group.rank}")
        if group.rank == 1:
            rpc.rpc_async("w1", time.sleep, (60,))
        with raises(rw.Error, ranks=[1]):
            rpc.join_rpc(timeout=[60, 0.2][group.rank])

    Job(2).run(body)


def test_ctrl_c_ends_a_wait_and_rpc_goes_on():
    def body(_):
        with rpc.init_rpc("w"):
            main = threading.main_thread().ident
            interrupt = lambda: signal.pthread_kill(main, signal.SIGINT)  # noqa: E731
            with raises(KeyboardInterrupt):
                rpc.rpc_sync("w", lambda: (time.sleep(0.1), interrupt(), time.sleep(0.5)))
            assert rpc.rpc_sync("w", abs, (-1,)) == 1

    Job(1).run(body)


def test_exit_is_quiet_with_calls_in_flight_and_in_a_forked_child():
    outcomes = Job(2).scripts("""
        from rankwise import rpc
        rpc.init_rpc(f"w{rw.init_process_group().rank}")
        futures = [rpc.rpc_async(to, time.sleep, (60,)) for to in rpc.worker_names()]
        if (child := os.fork()) == 0:
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0 and rpc.rpc_sync("w0", abs, (-1,)) == 1
        rw.barrier()
    """)
    assert [(code, errors) for code, _, errors in outcomes] == [(0, "")] * 2


def test_nothing_is_unpickled_for_a_client_without_the_secret(tmp_path):
    def body(_):
        before = listening_ports()
        with rpc.init_rpc("w"):
            ((host, port),) = listening_ports() - before
            assert host == "127.0.0.1"
            send_a_trap(port, tmp_path / "sprung", handler="")
            assert rpc.rpc_sync("w", abs, (-1,)) == 1
        assert not (tmp_path / "sprung").exists()

    Job(1).run(body)


@needs_hosts
def test_across_hosts():
    def body(rank):
        network.hosts[rank % 2].enter()
        with rw.init_process_group(master_addr="node-a"), rpc.init_rpc(f"w{rank}"):
            return [rpc.rpc_sync(to, lambda: os.uname().nodename) for to in rpc.worker_names()]

    with Network(2) as network:
        assert Job(3).spawn(body) == [["node-a", "node-b", "node-a"]] * 3
