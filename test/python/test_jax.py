"""rankwise.jax. JAX starts threads, so each rank imports it for itself."""

from unittest import mock

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, die, raises

SIZE = 3


def stacked_calls(jnp):
    """Each call, beside the same function of all the ranks' inputs, stacked."""
    only = (jnp.arange(SIZE) == 1)[:, None, None]
    return {
        "all_reduce": (rw.jax.all_reduce, lambda xs: jnp.stack([xs.sum(0)] * SIZE)),
        "avg": (lambda x: rw.jax.all_reduce(x, "avg"), lambda xs: jnp.stack([xs.mean(0)] * SIZE)),
        "max": (lambda x: rw.jax.all_reduce(x, "max"), lambda xs: jnp.stack([xs.max(0)] * SIZE)),
        "broadcast": (lambda x: rw.jax.broadcast(x, 1), lambda xs: jnp.stack([xs[1]] * SIZE)),
        "reduce": (lambda x: rw.jax.reduce(x, 1, "avg"), lambda xs: only * xs.mean(0)),
        "reduce prod": (lambda x: rw.jax.reduce(x, 1, "prod"), lambda xs: only * xs.prod(0)),
        "all_gather": (rw.jax.all_gather, lambda xs: jnp.stack([xs] * SIZE)),
        "gather": (lambda x: rw.jax.gather(x, 1), lambda xs: only[..., None] * xs),
        "scatter": (lambda x: rw.jax.scatter(x, 1), lambda xs: xs[1].reshape(SIZE, 2, 2)),
        "reduce_scatter": (rw.jax.reduce_scatter, lambda xs: xs.sum(0).reshape(SIZE, 2, 2)),
        "all_to_all": (
            rw.jax.all_to_all,
            lambda xs: xs.reshape(SIZE, SIZE, 2, 2).swapaxes(0, 1).reshape(xs.shape),
        ),
        "scan": (rw.jax.scan, lambda xs: xs.cumsum(0)),
        "exclusive": (lambda x: rw.jax.scan(x, exclusive=True), lambda xs: xs.cumsum(0) - xs),
        "shift": (
            lambda x: rw.jax.sendrecv(
                x, [1, 2, None][rw.get_rank()], 2 * x, [None, 0, 1][rw.get_rank()]
            ),
            lambda xs: jnp.stack([2 * xs[0], xs[0], xs[1]]),
        ),
    }


@pytest.mark.parametrize(
    "names",
    [
        ["all_reduce", "max", "reduce_scatter", "shift"],
        pytest.param(
            ["avg", "broadcast", "reduce", "reduce prod", "all_gather"], marks=pytest.mark.slow
        ),
        pytest.param(
            ["gather", "scatter", "all_to_all", "scan", "exclusive"], marks=pytest.mark.slow
        ),
    ],
)
def test_values_derivatives_and_batches_are_those_of_one_process(names):
    def body(group):
        import jax
        import jax.numpy as jnp

        rng, rank = np.random.default_rng(0), group.rank
        xs, changes = rng.normal(size=(2, SIZE, 2 * SIZE, 2)).astype(np.float32)

        def behaviour(function, x, change, weights):
            gradient = jax.grad(lambda x: (jnp.sin(function(x)) * weights).sum())(x)
            batch = jax.vmap(function, -1, -1)(jnp.stack([x, change], -1))
            return function(x), jax.jvp(function, [x], [change])[1], gradient, batch

        for name in names:
            ours, stacked = stacked_calls(jnp)[name]
            weights = rng.normal(size=jax.eval_shape(stacked, xs).shape).astype(np.float32)
            compiled = jax.jit(behaviour, static_argnums=0)
            got = compiled(ours, xs[rank], changes[rank], weights[rank])
            for actual, expected in zip(got, compiled(stacked, xs, changes, weights), strict=True):
                np.testing.assert_allclose(actual, expected[rank], atol=1e-5, err_msg=name)

    Job(SIZE).run(body)


def test_calls_keep_the_order_of_the_program():
    def body(group):
        import jax
        import jax.numpy as jnp

        # XLA would run these independent branches in any order.
        branches = jax.jit(lambda xs: [rw.jax.all_reduce(x @ x) for x in xs])
        xs = [jnp.eye(300) * (i + 1) for i in range(8)]
        for _ in range(20):
            results = branches(xs)
            assert rw.all_reduce(np.ones((300, 300), np.float32))[0, 0] == 2
            assert [float(y[0, 0]) for y in results] == [2 * (i + 1) ** 2 for i in range(8)]

        def step(carry, index):
            rw.jax.all_reduce(jnp.ones(5))  # Its result is not used, and it must still be made.
            return jax.lax.cond(index % 2 == 0, rw.jax.all_reduce, jnp.negative, carry), None

        looped = jax.jit(jax.value_and_grad(lambda x: jax.lax.scan(step, x, jnp.arange(4))[0]))
        assert [float(each) for each in looped(1.0 + group.rank)] == [6, 4]
        assert sum("float32[5]" in call.call for call in group.history()) == 4
        # Only rank 0 uses the result, and the other's input still has a gradient.
        unused = jax.grad(lambda x: (rw.jax.all_reduce(x), 0 * x)[group.rank])
        assert unused(1.0) == jax.jit(unused)(1.0) == 1
        assert jax.grad(jax.checkpoint(lambda x: rw.jax.all_reduce(x) ** 2))(1.0) == 8

    Job(2).run(body)


def test_a_call_with_constant_arguments_stays_in_a_differentiated_loop():
    def body(group):
        import jax
        import jax.numpy as jnp

        def step(product, index):
            own = index + 1.0 if group.rank == 0 else jnp.zeros(())
            return product * rw.jax.broadcast(jax.lax.stop_gradient(own)), None

        def loop(step):
            return lambda x: jax.lax.scan(step, x, jnp.arange(4))[0]

        for function in (loop(step), loop(jax.checkpoint(step)), loop(jax.jit(step))):
            assert jax.grad(function)(1.0) == jax.jit(jax.grad(function))(1.0) == 24

        varying = loop(lambda x, _: (rw.jax.all_reduce(x), None))
        assert jax.grad(jax.checkpoint(varying))(1.0) == 16
        constant = loop(lambda x, _: (x * rw.jax.all_reduce(1.0), None))
        with raises(NotImplementedError, "Move the call out of the loop"):
            jax.grad(jax.checkpoint(constant))(1.0)

        # Tensor parallelism is written with such a pair of functions.
        shared = jax.custom_vjp(lambda x: x)
        shared.defvjp(lambda x: (x, None), lambda _, dy: (rw.jax.all_reduce(dy),))
        summed = jax.custom_vjp(lambda x: rw.jax.all_reduce(x))
        summed.defvjp(lambda x: (summed(x), None), lambda _, dy: (dy,))
        layers = loop(lambda x, _: (summed(shared(x) * (group.rank + 1)), None))
        assert [float(each) for each in jax.jit(jax.value_and_grad(layers))(2.0)] == [162, 81]
        assert jax.lax.while_loop(lambda x: x < 9, rw.jax.all_reduce, 1) == 16
        assert jax.jit(rw.jax.all_reduce).lower(1.0).compile()(1.0) == 2
        with jax.disable_jit():
            assert rw.jax.all_reduce(1) == 2

    Job(2).run(body)


def test_pytrees_subgroups_and_errors():
    def body(group):
        import jax
        import jax.numpy as jnp

        tree = {"w": jnp.ones((200, 100)), "b": [jnp.ones(2, jnp.bfloat16), 1.0], "n": 1}
        total = jax.jit(rw.jax.all_reduce)(tree)
        assert jax.tree.all(jax.tree.map(lambda y, x: (y == 2 * x).all(), total, tree))
        assert total["b"][0].dtype == jnp.bfloat16
        assert rw.jax.all_reduce(1.0, group=group.split(group.rank)) == 1
        with raises(TypeError, "rankwise.jax.all_reduce"):
            jax.jit(lambda x: rw.all_reduce(x))(1.0)
        with raises(TypeError, "key_data"):
            rw.jax.broadcast(jax.random.key(0))
        with raises(ValueError, "src is 2"):
            rw.jax.broadcast(1.0, 2)
        with raises(jax.errors.JaxRuntimeError, "rank 1 (", "['a']: float32[]", "['b']: float32[]"):
            jax.block_until_ready(rw.jax.all_reduce({"ab"[group.rank]: 1.0}))

    Job(2).run(body)


def test_a_compiled_function_goes_on_after_a_loss():
    def body(group):
        import jax

        mean = jax.jit(lambda x: rw.jax.all_reduce(x @ x)[0, 0] / rw.get_world_size())
        x = np.eye(400, dtype=np.float32) * group.rank
        np.testing.assert_allclose(mean(x), 5 / 3)
        group.barrier()
        if group.rank == 2:
            group.recv_object(0), group.recv_object(1)
            die()
        group.send_object(None, 2)
        with raises(jax.errors.JaxRuntimeError, "rank 2 (", "was lost"):
            mean(x).block_until_ready()
        with raises(rw.PeerLostError, ranks=[2]):
            rw.barrier()
        rw.shrink()
        assert mean(x) == 0.5
        rw.destroy_process_group()

    Job(3).run(body, killed=[2])


def test_a_call_that_one_rank_leaves_out_is_never_paired_with_its_next():
    def body(world):
        import jax
        import jax.numpy as jnp

        group = world.split(0)
        if group.rank == 0:
            with raises(TypeError, "float32 and out is int32"):
                rw.jax.sendrecv(jnp.ones(1), 1, jnp.ones(1, int), 1, group=group)
        else:
            with raises(jax.errors.JaxRuntimeError, "refused", "out is int32"):
                rw.jax.sendrecv(None, None, jnp.ones(1), 0, group=group).block_until_ready()
        world.barrier()

        rw.jax.barrier()
        if world.rank == 0:
            world.recv_object(1)
            interrupted = mock.patch("jax.effects_barrier", side_effect=KeyboardInterrupt)
            with interrupted, raises(KeyboardInterrupt):
                world.all_reduce(np.ones(1))
        else:
            world.send_object(None, 0)
        with raises(rw.AbortedError, "jitted functions", ranks=[0]):
            world.all_reduce(np.ones(1))

    Job(2).run(body)


def test_a_sessions_functions_follow_its_groups():
    def size_seen():
        import jax

        state = rw.worker().state
        return int(state.setdefault("count", jax.jit(lambda: rw.jax.all_reduce(1)))())

    def shrinks():
        size_seen()
        rw.barrier()
        rw.shrink()
        return size_seen()

    def on_threads(_):
        with rw.Session.threads(2) as session, raises(ValueError, "workers that are threads"):
            session.submit_sync(size_seen)

    with rw.Session.processes(2) as session:
        assert session.submit_sync(shrinks) == [2, 2]
        assert session.submit_sync(size_seen) == [2, 2]
    Job(1).run(on_threads)
