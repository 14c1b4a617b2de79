import jax
import jax.numpy as jnp
import numpy as np
import optax

from sbmtl_jax.nets.gnn import GNN


def test_a_fresh_gnn_learns_to_read_its_neighbours_within_a_hundred_episodes():
    gnn, optimizer, labels = GNN(3, 16), optax.adam(0.003), np.arange(3).repeat(2)
    slots, mask = np.vstack([np.eye(3)[labels], np.full(3, 1 / 3)]), np.ones(7, bool)

    def loss(params, key):
        """Classes lie anywhere, so only a query's neighbours can tell its label."""
        centres, noise = jnp.split(jax.random.normal(key, (3 + 3 * 7, 16)), [3])
        members = np.array([[*labels, query] for query in range(3)])
        features = centres[members] + 0.5 * noise.reshape(3, 7, 16)
        nodes = jnp.concatenate([features, np.tile(slots, (3, 1, 1))], axis=-1)
        logits = gnn.apply(params, nodes, mask)[:, -1]
        return -jnp.trace(jax.nn.log_softmax(logits)), (logits.argmax(1) == np.arange(3)).mean()

    def step(carry, key):
        params, state = carry
        gradient, accuracy = jax.grad(loss, has_aux=True)(params, key)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, updates), state), accuracy

    params = jax.jit(gnn.init)(jax.random.key(0), jnp.zeros((1, 7, 19)), mask)
    keys = jax.random.split(jax.random.key(1), 100)
    assert jax.lax.scan(step, (params, optimizer.init(params)), keys)[1][-30:].mean() > 0.85
