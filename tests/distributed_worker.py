"""One of the two processes of `test_two_process_training_matches_single_device`."""

import sys
from functools import partial

import jax
from jax.experimental.multihost_utils import process_allgather

import jaxopt_lite as jo
from tests.helpers import assert_close, build_optimizer, make_gradients, make_random_tree, run_steps

if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address, initialization_timeout=120)
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    tx = jo.skip_nonfinite(build_optimizer("lamb", clip_norm=1.0))
    params = jax.device_get(make_random_tree())
    grads = make_gradients(params, 3)

    # Sharded parameters, with a `restore` between the second and third steps.
    sharded_params, sharded_grads = jax.device_put((params, grads), jax.NamedSharding(mesh, jax.P("x")))
    sharded_params, state = run_steps(tx, sharded_params, sharded_grads[:2], jax.jit(tx.init)(sharded_params))
    sharded_params, state = run_steps(tx, sharded_params, sharded_grads[2:], jo.restore(tx, sharded_params, state))
    assert not state["adam"]["mu"]["head"]["kernel"].is_fully_addressable
    gathered_params = process_allgather(sharded_params, tiled=True)
    assert_close(gathered_params, run_steps(tx, params, grads)[0])

    # Replicated parameters with sharded state.
    tx = jo.shard_state(tx, "x")
    replicated_params, replicated_grads = jax.device_put((params, grads), jax.NamedSharding(mesh, jax.P()))
    for init in (tx.init, jax.jit(tx.init)):
        actual, state = jax.jit(partial(run_steps, tx))(replicated_params, replicated_grads, init(replicated_params))
        assert actual["head"]["kernel"].is_fully_replicated
        mu = state["adam"]["mu"]["head"]["kernel"]
        assert mu.addressable_shards[0].data.size * mesh.size == mu.size
        assert_close(jax.device_get(actual), gathered_params)
    print("matches single device")
