"""What a network's weights alone tell: its layers' norms, its Lipschitz constant and R_A."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from lipmargin import tables
from lipmargin.network.building import read_network
from lipmargin.network.gains import Gains, gains
from lipmargin.network.graph import Network, UnsupportedOperation
from lipmargin.network.reading import ApplyFn
from lipmargin.network.weights import PyTree, Weights, is_array, read_reference
from lipmargin.norms import intervals
from lipmargin.norms.intervals import Interval
from lipmargin.numerics import backend, log_space, scaling, stacks
from lipmargin.operators.diagonal import Diagonal
from lipmargin.operators.linear import Linear
from lipmargin.operators.protocol import Operator, OperatorWeights


class LayerNorms(NamedTuple):
    """The two norms of a layer.

    Attributes:
        spectral: An interval that holds its spectral norm.
        group: The (2,1) norm of its unrolled matrix minus its reference.
    """

    spectral: Interval
    group: jax.Array


class Totals(NamedTuple):
    """Natural logarithms for the whole network.

    Attributes:
        lipschitz: Of the Lipschitz constant.
        complexity: Of the spectral complexity R_A.
        gains: Of the gains before and after each layer.
        atom_norms: For each trained layer, of the norm that its covering number depends on.
    """

    lipschitz: jax.Array
    complexity: jax.Array
    gains: Gains
    atom_norms: jax.Array

    @property
    def log_max_radius(self) -> jax.Array:
        """ln of the longest move of a real input that the constant holds for. Mostly infinite."""
        return self.gains.max_radius


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Measurement:
    """The result of `measure`. It is a pytree, and prints as a table.

    Attributes:
        layers: Each trained layer's `LayerNorms`, by name and in forward order. A layer is named by
            the paths of its weights in `params`. A weight that is used again is a new layer,
            `name#2`.
        upper_ends: The upper ends of all spectral norms: the trained layers', and then those of the
            linear stretches that had to be measured.
        obstacle: Why no Lipschitz constant is known, or None if one is.
        space: In words, where the constant measures distances.
        unread: The names of the weights that the logits depend on, but that are in no layer.
    """

    layers: OrderedDict[str, LayerNorms]
    upper_ends: jax.Array
    _totals: Totals | None
    obstacle: str | None = dataclasses.field(metadata={"static": True})
    space: str = dataclasses.field(metadata={"static": True})
    unread: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def totals(self) -> Totals:
        """All that follows from carrying the upper ends through the network.

        Raises:
            UnsupportedOperation: If no Lipschitz constant is known.
        """
        if self._totals is None:
            raise UnsupportedOperation(self.obstacle)
        return self._totals

    @property
    def log_lipschitz(self) -> jax.Array:
        """The logarithm of a Lipschitz constant, in l2, from one example to its logits.

        Raises:
            UnsupportedOperation: If none is known.
        """
        return self.totals.lipschitz

    @property
    def log_complexity(self) -> jax.Array:
        """The logarithm of the spectral complexity R_A.

        Raises:
            UnsupportedOperation: If no Lipschitz constant is known.
        """
        return self.totals.complexity

    def __repr__(self) -> str:
        ends = self.upper_ends
        if isinstance(ends, jax.core.Tracer) or not is_array(ends) or ends.ndim != 1:
            return f"Measurement(layers={dict(self.layers)})"  # Traced or batched: not one table.
        parts = [layer_table(jax.device_get(self.layers))]
        if self._totals is not None:
            totals = {
                f"Lipschitz constant in {self.space}, at most": self.log_lipschitz,
                "spectral complexity R_A": self.log_complexity,
            }
            parts.append(tables.table([(k, tables.from_log(float(x))) for k, x in totals.items()]))
        if self.unread:
            parts.append(f"These weights are in no layer, nor in R_A: {', '.join(self.unread)}.")
        return "\n\n".join(filter(None, [*parts, self.obstacle]))


def layer_table(layers: OrderedDict[str, LayerNorms]) -> str:
    """The layers' norms as text, with a line for each layer."""
    rows = [("layer", "spectral norm from", "to", "(2,1) norm")]
    for name, ((lower, upper), group) in layers.items():
        rows.append((name, f"{lower:.5g}", f"{upper:.5g}", f"{group:.5g}"))
    return tables.table(rows)


def _distances(
    operator: Linear | Diagonal, kernel: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return operator.group_norm(kernel * scale), operator.atom_norm(kernel * scale)


def _group_and_atom_norms(
    network: Network, differences: Sequence[jax.Array], spectral_norms: jax.Array
) -> list[jax.Array]:
    """For the trained layers, from their stacks' distances from the reference.

    Each is first rescaled by its spectral norm's lower end, to keep its squares in float32's range.
    """
    if not network.layers:
        return [jnp.zeros(0, jnp.float32)] * 2
    scales = jax.vmap(scaling.unit_scale)(spectral_norms[: len(network.layers)])
    operators = dict.fromkeys(layer.operator for layer in network.layers)
    parts = zip(operators, differences, stacks.split(scales, differences), strict=True)
    scaled = stacks.join([stacks.over(functools.partial(_distances, op), *p) for op, *p in parts])
    return network.in_layer_order([distance / scales for distance in scaled])


def _with_true_zero(log: jax.Array) -> jax.Array:
    return jnp.where(log_space.is_zero(log), -jnp.inf, log)


def log_spectral_complexity(before: jax.Array, groups: jax.Array, after: jax.Array) -> jax.Array:
    """ln R_A = ln (sum_i (u_i b_i d_i)^(2/3))^(3/2), from the logarithms of u, b and d."""
    return log_space.log_norm(before + groups + after, 2 / 3)


def summarize(
    network: Network,
    weights: Weights,
    kernels: list[OperatorWeights],
    references: list[jax.Array] | None,
    spectral: list[Interval],
) -> tuple[LayerNorms, Totals | None]:
    """Completes the stacks' spectral norms, be they intervals or estimates.

    Args:
        network: The network.
        weights: Its arrays.
        kernels: Those of its stacks.
        references: Those of its trained stacks in the reference, or None for zero.
        spectral: The spectral norms of its stacks.

    Returns:
        The norms as arrays, and the totals unless there is an obstacle. The spectral norms are
        those of the trained and then the frozen layers, the (2,1) norms those of the trained ones.
    """
    trained = kernels[: len({layer.operator for layer in network.layers})]
    differences = trained if references is None else list(map(jnp.subtract, trained, references))
    joined = stacks.join([*spectral] or [Interval(*jnp.zeros((2, 0), jnp.float32))])
    groups, atoms = _group_and_atom_norms(network, differences, joined.lower)
    layers = LayerNorms(network.in_layer_order(joined), groups)
    if network.obstacle:
        return layers, None
    carried = gains(network, weights, layers.spectral.upper)
    complexity = log_spectral_complexity(carried.before, log_space.log(groups), carried.after)
    terms = (sum(x.operator.kernel_shape[-2:]) + x.operator.terms for x in network.layers)
    atoms *= np.array([1 + scaling.rounding_allowance(count) for count in terms], np.float32)
    lipschitz, complexity = _with_true_zero(carried.total), _with_true_zero(complexity)
    return layers, Totals(lipschitz, complexity, carried, log_space.log(atoms))


@jax.jit
def _layer(layers: LayerNorms, index: int) -> LayerNorms:
    """One compilation serves all layers, where each slice by a constant would need its own."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), layers)


def assemble(network: Network, layers: LayerNorms, totals: Totals | None) -> Measurement:
    """The `Measurement` for what `summarize` returned."""
    by_name = OrderedDict((name, _layer(layers, i)) for i, name in enumerate(network.names))
    upper_ends, unread = layers.spectral.upper, tuple(network.unread)
    return Measurement(by_name, upper_ends, totals, network.obstacle, network.space, unread)


compiled_kernels = backend.jit_without_tuning(
    Network.kernels, static_argnums=0, static_argnames="is_reference"
)
compiled_intervals = backend.jit_without_tuning(intervals.of_stacks, static_argnums=(0, 3, 4))
_summarize = backend.jit_without_tuning(summarize, optimize=False, static_argnums=0)


def measure_network(
    network: Network,
    weights: Weights,
    reference: PyTree,
    randomness: Callable[[Sequence[Operator]], ArrayLike],
    rtol: float,
    delta: float,
) -> Measurement:
    """`measure` for a network that is read already, with the start vectors from `randomness`."""
    intervals.check_tolerances(rtol, delta)
    kernels, reference = compiled_kernels(network, weights), read_reference(reference, weights)
    references = reference and compiled_kernels(network, reference, is_reference=True)
    spectral = []
    if operators := tuple(network.stacks):
        spectral = compiled_intervals(
            operators, kernels, jax.device_put(randomness(operators)), rtol, delta
        )
    return assemble(network, *_summarize(network, weights, kernels, references, spectral))


def measure(
    apply_fn: ApplyFn,
    params: PyTree,
    example: PyTree,
    *,
    reference: PyTree = None,
    key: jax.Array | None = None,
    rtol: float = 1e-3,
    delta: float = 1e-6,
) -> Measurement:
    """Measures each layer's norms, the model's Lipschitz constant and its spectral complexity.

    The model is traced, and each layer is measured as a whole operator at its input's size. It
    works under `jit`, `vmap` and `grad`, where gradients hold the singular vectors fixed. A second
    call with new weights compiles nothing.

    Args:
        apply_fn: `apply_fn(params, batch)` returns logits, in inference mode. Their shape is
            `(n, classes)`, `(n, ..., classes)`, `(n, 1)` or `(n,)`. A final softmax, log-softmax or
            sigmoid of one logit is left out.
        params: Any pytree, batch statistics included.
        example: An array of shape `(n, ...)`, or a pytree of them. Only shapes and dtypes matter.
        reference: A pytree like `params` that the (2,1) norms are measured from, chosen without
            looking at the data. By default, zero.
        key: Draws the intervals' start vectors. By default they are one fixed draw.
        rtol: Each interval's upper end is within this share of its lower end.
        delta: The chance, over `key`, that a given layer's upper end is too low.

    Returns:
        A `Measurement`. Its layers' norms are there even if no Lipschitz constant is known.

    Raises:
        ValueError: If the model mixes the examples of a batch, has no weights or is too large, or
            if the example, the logits, the reference or a tolerance has the wrong form.

    References:
        Bartlett, Foster and Telgarsky, Spectrally-normalized margin bounds for neural networks,
        NeurIPS 2017.

    >>> measured = measure(lambda w, x: x + x @ w, 0.5 * jnp.eye(3), jnp.ones((1, 3)))
    >>> round(float(jnp.exp(measured.log_lipschitz)), 2)
    1.5
    """
    network, weights = read_network(apply_fn, params, example)
    randomness = functools.partial(intervals.gaussians, key)
    return measure_network(network, weights, reference, randomness, rtol, delta)
