"""A model as a graph of steps, from its inputs to its logits."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.network.layers import TrainedLayer
from lipmargin.network.model import Model
from lipmargin.network.steps import Bias, FrozenLayer, Step
from lipmargin.network.weights import PyTree, Weights
from lipmargin.numerics import scaling
from lipmargin.operators.protocol import Operator, OperatorWeights
from lipmargin.tracing.program import Value


class UnsupportedOperation(ValueError):
    """The model holds an operation for which no Lipschitz rule is known.

    It is raised when a total that needs a constant is asked for, such as
    `Measurement.log_lipschitz`. The message names the operation, its module and its line. The
    layers' norms work all the same, and `declare_lipschitz` can supply the missing constant.
    """


@dataclasses.dataclass(frozen=True)
class Network:
    """A model's steps. Networks of equal models are equal, so they share their compilations.

    Attributes:
        model: The model.
        steps: By their outputs, in forward order.
        bounded: The values whose size has a bound that holds for every input.
        is_confined: Whether those bounds need the embedded tokens to stay near their tables.
    """

    model: Model
    steps: dict[Value, Step] = dataclasses.field(compare=False)
    bounded: set[Value] = dataclasses.field(compare=False)
    is_confined: bool = dataclasses.field(compare=False)

    @functools.cached_property
    def layers(self) -> list[TrainedLayer]:
        """The trained layers, in forward order."""
        return [step.layer for step in self.steps.values() if isinstance(step.layer, TrainedLayer)]

    @functools.cached_property
    def frozen(self) -> list[FrozenLayer]:
        """The frozen layers. One that is used several times is here once."""
        all_layers = (step.layer for step in self.steps.values())
        return list(dict.fromkeys(x for x in all_layers if isinstance(x, FrozenLayer)))

    @property
    def measured(self) -> int:
        """How many norms it takes: those of the trained layers, then those of the frozen ones."""
        return len(self.layers) + len(self.frozen)

    @functools.cached_property
    def biases(self) -> list[Bias]:
        """The biases that may have been trained."""
        return [bias for step in self.steps.values() for bias in step.biases if bias.entries]

    @functools.cached_property
    def names(self) -> list[str]:
        """Of the trained layers. Further uses of one array are `name#2`, `name#3` and so on."""
        uses: Counter[str] = Counter()
        names: dict[str, None] = {}
        for layer in self.layers:
            name = plain = layer.name
            while name in names:
                uses[plain] += 1
                name = f"{plain}#{uses[plain] + 1}"
            names[name] = None
        return list(names)

    @functools.cached_property
    def stacks(self) -> dict[Operator, list[int]]:
        """The layers that share each operator, the trained ones first. A stack compiles once."""
        stacks = defaultdict(list)
        operators: list[Operator] = [layer.operator for layer in self.layers]
        for index, operator in enumerate(operators + [layer.operator for layer in self.frozen]):
            stacks[operator].append(index)
        return dict(stacks)

    def kernels(self, weights: Weights, *, is_reference: bool = False) -> list[OperatorWeights]:
        """The weights of each of the `stacks`, along a leading axis.

        A reference has only the stacks of trained layers.
        """
        values = self.model.evaluation(weights)
        kernels: list[OperatorWeights] = [
            layer.kernel(values, is_reference=is_reference) for layer in self.layers
        ]
        if not is_reference:
            kernels += [layer.kernel(values) for layer in self.frozen]
        return [
            jax.tree.map(lambda *arrays: jnp.stack(arrays), *(kernels[i] for i in indices))
            for indices in self.stacks.values()
            if indices[0] < len(kernels)
        ]

    def in_layer_order(self, joined: PyTree) -> PyTree:
        """Reorders results that were joined stack by stack, for all stacks or the trained ones."""
        order = [index for indices in self.stacks.values() for index in indices]
        return jax.tree.map(lambda x: x[np.argsort(order[: len(x)])], joined)

    def upstream_of(self, is_chosen: Callable[[Step], bool]) -> set[Value]:
        """The values from which some path to the logits goes through a chosen step."""
        upstream: set[Value] = set()
        for output, step in reversed(self.steps.items()):
            if output in upstream or is_chosen(step):
                upstream.update(step.inputs)
        return upstream

    @functools.cached_property
    def has_products(self) -> bool:
        """Whether some gains depend on the sizes of values, and so on all the weights before."""
        return any(step.product for step in self.steps.values())

    @functools.cached_property
    def loose_arrays(self) -> list[Value]:
        """The arrays, in `params` or closed over, that are read other than as layers or biases."""
        settings = [value for step in self.steps.values() for value in step.settings]
        settings += [layer.input for layer in self.layers if layer.is_embedding]
        if self.model.output not in self.model.moving:
            settings.append(self.model.output)
        return self.model.arrays_behind(*settings)

    @functools.cached_property
    def unread(self) -> list[str]:
        """The names of the weights in `params` that the logits depend on, but that no layer has."""
        model = self.model
        in_layers = model.arrays_behind(*(layer.weight for layer in self.layers))
        weights = (x for x in self.loose_arrays if x in model.learned and x not in in_layers)
        return [model.array_names[x] for x in weights if x.is_real or x.is_complex]

    def loose_bits(self, weights: Weights, reference: Weights | None) -> dict[str, float]:
        """The bits of all that might have been learned, and that no layer or bias covers.

        An array that equals its reference costs one bit. With a reference, this reads the arrays'
        values, and cannot be traced.
        """
        model, bits = self.model, defaultdict[str, float](int)
        for value in self.loose_arrays:
            size = 8 * value.dtype.itemsize * value.size
            if reference is not None and value in model.params:
                index = model.params.index(value)
                is_same = jnp.array_equal(weights.params[index], reference.params[index])
                size = 1 if is_same else size + 1
            bits[model.array_names[value]] += size
        bits["numbers in params"] += model.setting_bits
        bits["numbers in the code"] += model.number_bits
        bits["arrays in loops, branches and callbacks"] += model.hidden_bits
        return {name: count for name, count in bits.items() if count}

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why no Lipschitz constant is known, if none is."""
        model, start = self.model, "The model has no known Lipschitz constant:"
        if model.output not in model.moving:
            return f"{start} its logits depend on no real-valued input and on no embedding."
        if step := next((step for step in self.steps.values() if step.obstacle), None):
            constants = (value for value in step.settings if value in model.learned)
            used = ", ".join(model.array_names[x] for x in model.arrays_behind(*constants))
            return (
                f"{start} {step.op.where} {step.obstacle}."
                + (f" It uses the weights {used}, which are not read as a layer." if used else "")
                + " If you know a constant for a function around it, give it with "
                "lipmargin.declare_lipschitz. The norms of the layers work without it."
            )
        if not model.keeps_examples_apart:
            lost = model.traced.downstream(model.inputs).difference(model.places)
            op = next(op for op in model.traced.ops if op.outputs[0] in lost)
            return (
                f"{start} it cannot be told whether {op.where} mixes the examples of a batch. A "
                "declared function must keep its input's axes up to the batch axis."
            )
        return None

    @functools.cached_property
    def outside_theorem(self) -> str | None:
        """Why the covering bound is not proved for this network, if it is not."""
        if self.obstacle:
            return "no Lipschitz constant is known"
        if self.has_products:
            return "the gains of its gates or attention depend on the weights before them"
        used = (value for value in self.model.inputs if self.model.program.consumers[value])
        if any(map(self.model.is_held, used)):
            return "it reads token ids, lengths or masks, which are not vectors"
        return None

    @property
    def space(self) -> str:
        """In words, where the Lipschitz constant and the radii measure distances."""
        if not self.model.embeddings:
            has_held = any(map(self.model.is_held, self.model.inputs))
            return "the real-valued inputs, with the others held" if has_held else "the inputs"
        if self.model.continuous_inputs:
            return "the real-valued inputs and the embedded tokens"
        return "the embedded tokens"

    def input_norms(self, leaves: Sequence[jax.Array]) -> jax.Array:
        """The l2 norm of each example of a batch, in which a token counts as a one-hot vector."""
        model, count = self.model, len(leaves[0])
        tokens = sum(layer.operator.repeats for layer in self.layers if layer.is_embedding)
        parts = [jnp.full((count, 1), math.sqrt(tokens), jnp.float32)] if tokens else []
        for value, leaf in zip(model.inputs, leaves, strict=True):
            if value in model.continuous_inputs:
                parts.append(leaf.reshape(count, -1).astype(jnp.float32))
        return jax.vmap(scaling.norm)(
            jnp.concatenate(parts or [jnp.zeros((count, 1), "f")], axis=1)
        )

    @property
    def width(self) -> int:
        """The most numbers that one example takes between two steps."""
        sizes = (sum(x.size for x in self.model.continuous_inputs), *(x.size for x in self.steps))
        return max(sizes) // self.model.batch_size

    @property
    def is_chain(self) -> bool:
        """Whether it is matrices and fixed maps in a row, with nothing learned between them."""
        slopes = any(getattr(layer.operator, "one_sided", False) for layer in self.layers)
        joins = any(len(step.inputs) > 1 for step in self.steps.values())
        return bool(self.layers) and not (self.outside_theorem or self.biases or slopes or joins)

    @property
    def is_relu_chain(self) -> bool:
        """Whether it is a chain with nothing but ReLUs between its layers."""

        def is_plain(output: Value, step: Step) -> bool:
            op = step.op
            rearranges = op.record.only_moves and output.size == step.inputs[0].size
            is_relu = op.name == "relu" or (op.name == "max" and 0 in (x.fill for x in op.inputs))
            return step.gains == (1,) and step.layer is None and (rearranges or is_relu)

        return self.is_chain and all(
            isinstance(step.layer, TrainedLayer) or is_plain(output, step)
            for output, step in self.steps.items()
        )
