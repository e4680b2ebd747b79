"""What a network's weights alone tell: its layers' norms, its Lipschitz constant and R_A."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.network.gains import Gains, gains
from lipmargin.network.graph import Network, UnsupportedOperation, read_network
from lipmargin.network.model import Weights, read_reference
from lipmargin.norms import intervals
from lipmargin.norms.intervals import Interval
from lipmargin.numerics import log_space, scaling, stacks
from lipmargin.operators.linear import Linear


class LayerNorms(NamedTuple):
    spectral: Interval
    group: jax.Array
    """The (2,1) norm of the unrolled operator minus its reference."""


class Totals(NamedTuple):
    """Logarithms for the whole network."""

    lipschitz: jax.Array
    complexity: jax.Array
    gains: Gains
    atom_norms: jax.Array
    """For each layer, the norm that its covering number depends on."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measurement:
    """A pytree. The totals use the upper ends, and raise for a model without a global constant."""

    layers: OrderedDict[str, LayerNorms]
    _totals: Totals | None
    obstacle: str | None = dataclasses.field(metadata={"static": True})
    """Why the model has no global constant, if it has none."""

    @property
    def totals(self) -> Totals:
        if self._totals is None:
            raise UnsupportedOperation(self.obstacle)
        return self._totals

    @property
    def log_lipschitz(self) -> jax.Array:
        """ln of a Lipschitz constant, in l2, from one example to its logits."""
        return self.totals.lipschitz

    @property
    def log_complexity(self) -> jax.Array:
        """ln R_A, the spectral complexity."""
        return self.totals.complexity


def _distances(
    operator: Linear, kernel: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return operator.group_norm(kernel * scale), operator.atom_norm(kernel * scale)


def _exposed(log: jax.Array) -> jax.Array:
    return jnp.where(log_space.is_zero(log), -jnp.inf, log)


def log_spectral_complexity(before: jax.Array, groups: jax.Array, after: jax.Array) -> jax.Array:
    """ln R_A = ln (sum_i (u_i b_i d_i)^(2/3))^(3/2), from the logarithms of u, b and d."""
    return log_space.log_norm(before + groups + after, 2 / 3)


def summarize(
    network: Network,
    weights: Weights,
    kernels: list[jax.Array],
    references: list[jax.Array] | None,
    spectral: list[Interval],
) -> tuple[LayerNorms, Totals | None]:
    """Completes the stacks' spectral norms, be they intervals or estimates, for all layers."""
    moved = kernels if references is None else map(jnp.subtract, kernels, references)
    joined = stacks.join(spectral)
    scales = jax.vmap(scaling.unit_scale)(joined.upper)
    parts = zip(network.stacks, moved, stacks.split(scales, kernels), strict=True)
    scaled = stacks.join([stacks.over(functools.partial(_distances, op), *p) for op, *p in parts])
    ends = network.in_layer_order(joined)
    groups, atoms = network.in_layer_order([distance / scales for distance in scaled])
    layers = LayerNorms(ends, groups)
    if network.obstacle:
        return layers, None
    found = gains(network, weights, ends.upper)
    complexity = log_spectral_complexity(found.before, log_space.log(groups), found.after)
    terms = [
        sum(layer.operator.kernel_shape[-2:]) + layer.operator.terms for layer in network.layers
    ]
    atoms *= np.array([1 + scaling.rounding_allowance(count) for count in terms], np.float32)
    return layers, Totals(_exposed(found.total), _exposed(complexity), found, log_space.log(atoms))


@jax.jit
def _layer(layers: LayerNorms, index: int) -> LayerNorms:
    """One compilation serves all layers, where each slice by a constant would need its own."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), layers)


def assemble(network: Network, layers: LayerNorms, totals: Totals | None) -> Measurement:
    by_name = OrderedDict((name, _layer(layers, i)) for i, name in enumerate(network.names))
    return Measurement(by_name, totals, network.obstacle)


_kernels = jax.jit(Network.kernels, static_argnums=0, static_argnames="is_reference")


@functools.cache
def _stages(untuned: bool) -> tuple[Callable, Callable]:
    """On a GPU, tuning each product takes most of a first call, and saves a tenth of later ones.
    Only an outermost `jit` can turn that off."""
    options = {"xla_gpu_enable_triton_gemm": False} if untuned else None
    return (
        jax.jit(intervals.of_stacks, static_argnums=(0, 3, 4), compiler_options=options),
        jax.jit(summarize, static_argnums=0, compiler_options=options),
    )


def measure_network(
    network: Network,
    weights: Weights,
    reference: Any,
    randomness: Callable,
    rtol: float,
    delta: float,
) -> Measurement:
    intervals.check_tolerances(rtol, delta)
    kernels, reference = _kernels(network, weights), read_reference(reference, weights)
    references = reference and _kernels(network, reference, is_reference=True)
    drawn = jax.device_put(randomness(tuple(network.stacks)))
    traced = any(
        isinstance(x, jax.core.Tracer)
        for x in jax.tree.leaves((kernels, references, drawn, weights))
    )
    of_stacks, of_network = _stages(untuned=jax.default_backend() == "gpu" and not traced)
    spectral = of_stacks(tuple(network.stacks), kernels, drawn, rtol, delta)
    return assemble(network, *of_network(network, weights, kernels, references, spectral))


def measure(
    apply_fn: Callable,
    params: Any,
    example: Any,
    *,
    reference: Any = None,
    key: jax.Array | None = None,
    rtol: float = 1e-3,
    delta: float = 1e-6,
) -> Measurement:
    """Each layer's norms, the model's Lipschitz constant and its spectral complexity.

    Args:
      apply_fn: `apply_fn(params, batch)` returns logits, in inference mode.
      params: Any pytree, batch statistics included.
      example: An array with a leading batch axis. Only its shape and dtype matter.
      reference: A pytree like `params` that the (2,1) norms are measured from, chosen without
        looking at the data. By default, zero.
      key, rtol, delta: As in `spectral_norm`, for each layer.

    >>> found = measure(lambda w, x: x + x @ w, 0.5 * jnp.eye(3), jnp.ones((1, 3)))
    >>> round(float(jnp.exp(found.log_lipschitz)), 2)
    1.5
    """
    network, weights = read_network(apply_fn, params, example)
    randomness = functools.partial(intervals.gaussians, key)
    return measure_network(network, weights, reference, randomness, rtol, delta)
