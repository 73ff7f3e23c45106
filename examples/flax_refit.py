"""An ordinary Flax NNX script, which trains a model and serves a bfloat16 copy of it.

flax_plain.py does without jaxrefit. flax_refit.py adds LoRA, refits through a store and
checkpoints, and writes into the working directory. Compare the two with `diff`.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxrefit as jr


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


model = jr.apply_lora_to_layers(MLP(), lora_rank=4)
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)
served = MLP(jnp.bfloat16)
x = jax.random.normal(jax.random.key(0), (256, 64))
publisher = jr.Publisher("refit-store", dtype=jnp.bfloat16, export=jr.export.fold_lora())
subscriber = jr.Subscriber("refit-store")

for step in range(3):
    loss = train_step(model, optimizer, x)
    publisher.publish(model)
    subscriber.pull(served, donate=True)  # In the server, which may be another process.
    jr.save_checkpoint("checkpoint", (model, optimizer), overwrite=True)
    print(f"step {step}: loss {loss:.4f}, then {loss_of(served, x):.4f} as served")

restored, restored_optimizer = jr.load_checkpoint("checkpoint", (model, optimizer))
