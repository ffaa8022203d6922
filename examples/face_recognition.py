"""The face-recognition pattern: a replicated backbone and a classifier sharded by class, under one scaler.

Digits stand in for faces, with many more identities than the ten that occur. For several processes, start each with
--coordinator HOST:PORT --processes N --process I.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import lossscale as ls
from examples import digits

IDENTITIES_PER_DEVICE, IMAGES_PER_DEVICE, EMBEDDING = 1024, 16, 32
BACKBONE = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(128), nn.relu, nn.Dense(EMBEDDING)])
SPECS = {"backbone": P(), "classifier": P("devices")}
PARTS = list(SPECS)


def cosines(params, images, gather=lambda x: x):
    embeddings = gather(BACKBONE.apply(params["backbone"], images))
    return nn.standardize(embeddings) @ nn.standardize(params["classifier"]).T / EMBEDDING


def margin_loss(params, images, labels):
    """CosFace, on one device: every image against this device's identities."""
    gather = functools.partial(lax.all_gather, axis_name="devices", tiled=True)
    is_target = nn.one_hot(gather(labels) - lax.axis_index("devices") * IDENTITIES_PER_DEVICE, IDENTITIES_PER_DEVICE)
    logits = 16 * (cosines(params, images, gather) - 0.2 * is_target)
    totals, targets = lax.psum((jnp.exp(logits).sum(-1), (logits * is_target).sum(-1)), "devices")
    return jnp.mean(jnp.log(totals) - targets)


@jax.custom_jvp
def zeros_with_slope(x, slope):
    return jnp.zeros_like(x * slope)


zeros_with_slope.defjvps(lambda tangent, _, x, slope: tangent * slope, None)


def make_step(amp, tx, mesh):
    loss_fn = jax.shard_map(margin_loss, mesh=mesh, in_specs=(SPECS, P("devices"), P("devices")), out_specs=P())

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(SPECS, P("devices")), out_specs=SPECS)
    def spoil_backward(params, faults):
        """Changes no value, but makes a part's gradient infinite on each device that `faults` marks."""

        def spoil(leaf, fault):
            zeros = zeros_with_slope(leaf, jnp.where(fault, jnp.inf, 0.0))
            return leaf + (zeros if leaf is params["classifier"] else lax.psum(zeros, "devices"))

        return {x: jax.tree.map(functools.partial(spoil, fault=faults[0, i]), params[x]) for i, x in enumerate(PARTS)}

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, opt_state, images, labels, faults):
        loss, grads = amp.value_and_grad(lambda p: loss_fn(spoil_backward(p, faults), images, labels), opt_state)(
            params
        )
        finite = {part: ls.all_finite(grads[part]) for part in PARTS}
        return *ls.apply_gradients(tx, grads, opt_state, params, value=loss), finite

    return train_step


def parse(argv):
    parser = digits.parser(__doc__, steps=200)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)
    parser.add_argument("--cpu-devices", type=int, default=4, help="for each process, where there is no accelerator")
    parser.add_argument("--clean", action="store_true", help="plant no overflows")
    return parser.parse_args(argv)


def start_jax(options):
    jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )


def train(options):
    mesh = Mesh(np.array(jax.devices()), "devices")

    def place(array, spec):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), np.asarray(array).__getitem__)

    data, (test_images, test_labels) = digits.load()
    spacing = mesh.size * IDENTITIES_PER_DEVICE // 10  # so that every shard holds some of the ten
    params = {
        "backbone": BACKBONE.init(jax.random.key(0), test_images[:1]),
        "classifier": jax.random.normal(jax.random.key(1), (mesh.size * IDENTITIES_PER_DEVICE, EMBEDDING)),
    }
    params = {part: jax.tree.map(functools.partial(place, spec=SPECS[part]), params[part]) for part in PARTS}
    amp = ls.mixed_precision(
        options.policy, scaler=ls.dynamic(2**15, growth_interval=1000, hysteresis=2, max_scale=2**15)
    )
    optimizers = {"backbone": optax.adam(3e-3), "classifier": optax.sgd(1.0, momentum=0.9)}
    tx = amp.wrap_optimizer(optax.partition(optimizers, {part: part for part in PARTS}))
    opt_state = tx.init(params)
    train_step = make_step(amp, tx, mesh)

    # The last device overflows twice in a row, which at hysteresis 2 backs off once.
    planted = {} if options.clean else {options.steps // 2: "classifier", options.steps // 2 + 1: "backbone"}
    for step in range(options.steps):
        images, labels = digits.batch(data, step, mesh.size * IMAGES_PER_DEVICE)
        faults = np.zeros((mesh.size, len(PARTS)), bool)
        faults[-1] = [planted.get(step) == part for part in PARTS]
        batch = (place(array, P("devices")) for array in (images, labels * spacing, faults))
        params, opt_state, finite = train_step(params, opt_state, *batch)
        if overflowed := [part for part in PARTS if not finite[part]]:
            scale = ls.get_scaler(opt_state).loss_scale
            print(f"step {step}: {' and '.join(overflowed)} overflowed; both parts skipped, scale {float(scale):g}")

    print(ls.stats(opt_state))
    checksum = sum(np.abs(np.asarray(leaf), dtype=float).sum() for leaf in jax.tree.leaves(params["backbone"]))
    print(f"backbone checksum {float(checksum).hex()}")
    predicted = jax.jit(lambda p: cosines(p, test_images).argmax(-1), out_shardings=NamedSharding(mesh, P()))(params)
    accuracy = float(np.mean(np.asarray(predicted) == test_labels * spacing))
    print(f"test accuracy {accuracy:.1%} among {len(params['classifier']):,} identities on {mesh.size} devices")
    return accuracy


if __name__ == "__main__":
    arguments = parse(None)
    start_jax(arguments)
    train(arguments)
