"""An ordinary Flax NNX script, which trains a model and serves a bfloat16 copy of it.

flax_plain.py does without jaxrefit. flax_refit.py adds LoRA, refits through a store and
checkpoints, and writes into the working directory. Compare the two with `diff`.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class MLP(nnx.Module):
    def __init__(self, param_dtype: jax.typing.DTypeLike = jnp.float32) -> None:
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(64, 64, param_dtype=param_dtype, rngs=rngs)
        self.out = nnx.Linear(64, 64, param_dtype=param_dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(nnx.gelu(self.hidden(x)))


def loss_of(model: MLP, x: jax.Array) -> jax.Array:
    return optax.squared_error(model(x), jnp.sin(x)).mean()


@nnx.jit
def train_step(model: MLP, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, optimizer.wrt))(model, x)
    optimizer.update(model, grads)
    return loss


model = MLP()
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
served = MLP(jnp.bfloat16)
x = jax.random.normal(jax.random.key(0), (256, 64))

for step in range(3):
    loss = train_step(model, optimizer, x)
    nnx.update(served, jax.tree.map(lambda w: w.astype(jnp.bfloat16), nnx.state(model)))
    print(f"step {step}: loss {loss:.4f}, then {loss_of(served, x):.4f} as served")
