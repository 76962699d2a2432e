"""Global clip and Adam in PyTorch and in Optax. Each call waits for its result."""

import numpy as np


def pytorch_step(shapes, device="cpu"):
    import torch

    weights = [torch.randn(shape, device=device).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.Adam(weights, 1e-4, fused=True)

    def run():
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def random_arrays(shapes):
    import jax

    random = np.random.default_rng(0)
    return [jax.numpy.array(random.standard_normal(shape, "float32")) for shape in shapes]


def jitted(update, state, shapes, dtype="float32"):
    """For `update(state, grads)`, which gives the next state and may write into this one."""
    import jax

    compiled, held = jax.jit(update, donate_argnums=0), [state]
    grads = [x.astype(dtype) for x in random_arrays(shapes)]

    def run():
        held[0] = jax.block_until_ready(compiled(held[0], grads))

    return run


def optax_step(shapes, guard=False):
    import optax

    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-4))
    rule = optax.apply_if_finite(rule, 100) if guard else rule

    def update(state, grads):
        changes, slots = rule.update(grads, state[1])
        return optax.apply_updates(state[0], changes), slots

    weights = random_arrays(shapes)
    return jitted(update, (weights, rule.init(weights)), shapes)
