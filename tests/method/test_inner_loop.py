import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sbmtl_jax.method.paper.inner_loop import InnerLoop, draw_batches, fine_tune, make_optimizer
from tests.tiny import assert_close

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((6, 4), np.float32)
TARGETS = np.eye(3, dtype=np.float32).repeat(2, axis=0)
START = {"blocks": X[:4], "classifier": X[2:, :3]}
batches_of = jax.jit(draw_batches, static_argnums=0)


def loss(params, batch):
    logits = jnp.tanh(jnp.asarray(X)[batch] @ params["blocks"]) @ params["classifier"]
    return optax.softmax_cross_entropy(logits, jnp.asarray(TARGETS)[batch]).mean()


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "benchmark"])
def test_the_scan_equals_a_python_loop(optimizer):
    loop = InnerLoop(optimizer, batch_size=4, epochs=4)
    params, transform = START, make_optimizer(loop)
    state, gradient = transform.init(params), jax.jit(jax.grad(loss))
    for batch in batches_of(loop, TARGETS, KEY):
        updates, state = transform.update(gradient(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    scanned = jax.jit(lambda: fine_tune(loop, loss, START, TARGETS, KEY))()
    assert_close(optax.tree.sub(scanned, START), optax.tree.sub(params, START), 1e-3)


def test_the_benchmarks_optimiser_equals_pytorchs():
    torch = pytest.importorskip("torch")
    theirs = {name: torch.tensor(x) for name, x in START.items()}
    momentum = {"momentum": 0.9, "dampening": 0.9, "weight_decay": 0.001}
    groups = [{"params": [theirs["blocks"]]}, {"params": [theirs["classifier"]], **momentum}]
    optimizer, transform = torch.optim.SGD(groups, lr=0.01), make_optimizer(InnerLoop("benchmark"))
    params, state = START, transform.init(START)
    for _ in range(4):
        for x in theirs.values():
            x.grad = x.sin()
        optimizer.step()
        updates, state = transform.update(jax.tree.map(np.sin, params), state, params)
        params = optax.apply_updates(params, updates)
    assert_close(params, {name: x.numpy() for name, x in theirs.items()}, 1e-6)


def test_batches_are_full_and_cut_from_consecutive_shuffles():
    batches = np.asarray(batches_of(InnerLoop(), np.eye(5).repeat(5, axis=0), KEY))
    assert batches.shape == (47, 8)
    epochs = batches.ravel()[:375].reshape(15, 25)
    assert (np.sort(epochs) == np.arange(25)).all() and (epochs[0] != epochs[1]).any()


def test_classes_are_drawn_equally_whatever_their_shots():
    labels = np.arange(3).repeat([60, 6, 6])
    drawn = labels[batches_of(InnerLoop(epochs=4), np.eye(3)[labels], KEY)]
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / drawn.size, 1 / 3, atol=0.03)


def test_padding_changes_neither_the_batches_nor_the_number_of_steps():
    loop = InnerLoop(batch_size=4, epochs=4)
    adapt = jax.jit(lambda targets: fine_tune(loop, loss, START, targets, KEY))
    assert_close(adapt(np.pad(TARGETS, ((0, 10), (0, 2)))), adapt(TARGETS))


def test_an_unknown_optimiser_is_refused():
    with pytest.raises(ValueError, match="no 'adamw'"):
        InnerLoop("adamw")
