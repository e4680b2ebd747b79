"""A model as a graph of steps, from its input to its logits."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.network import batch, layers, patterns, steps
from lipmargin.network.model import Model, Weights, read_model
from lipmargin.network.steps import Bias, Step
from lipmargin.operators.linear import Linear
from lipmargin.tracing.program import Value

_RESHAPING = ("reshape", "squeeze", "transpose", "convert_element_type")


class UnsupportedOperation(ValueError):
    """The model holds an operation without a known global Lipschitz constant."""


@dataclasses.dataclass(frozen=True)
class Network:
    """Networks of equal models are equal, so code compiled for one serves the other."""

    model: Model
    steps: dict[Value, Step] = dataclasses.field(compare=False)
    """By output, in forward order."""

    @functools.cached_property
    def layers(self) -> list[layers.Layer]:
        return [step.layer for step in self.steps.values() if step.layer is not None]

    @functools.cached_property
    def biases(self) -> list[Bias]:
        """Those that may be trained."""
        return [bias for step in self.steps.values() for bias in step.biases if bias.entries]

    @functools.cached_property
    def names(self) -> list[str]:
        """Of the layers. Further uses of one array are `name#2`, `name#3` and so on."""
        uses: Counter[str] = Counter()
        names: dict[str, None] = {}
        for layer in self.layers:
            name = layer.name
            while name in names:
                uses[layer.name] += 1
                name = f"{layer.name}#{uses[layer.name] + 1}"
            names[name] = None
        return list(names)

    @functools.cached_property
    def stacks(self) -> dict[Linear, list[int]]:
        """The layers that share each operator. They are measured together, and compiled once."""
        stacks = defaultdict(list)
        for index, layer in enumerate(self.layers):
            stacks[layer.operator].append(index)
        return dict(stacks)

    def kernels(self, weights: Weights, *, is_reference: bool = False) -> list[jax.Array]:
        """One array for each of the `stacks`."""
        values = self.model.evaluation(weights)
        return [
            jnp.stack([self.layers[i].kernel(values, is_reference=is_reference) for i in indices])
            for indices in self.stacks.values()
        ]

    def in_layer_order(self, joined: Any) -> Any:
        """From results that are joined stack by stack."""
        inverse = np.argsort([index for indices in self.stacks.values() for index in indices])
        return jax.tree.map(lambda x: x[inverse], joined)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the network has no Lipschitz constant, if it has none."""
        step = next((step for step in self.steps.values() if not step.has_rule), None)
        if step is None:
            return None
        if step.op.name in ("mul", "div", "dot_general") and len(step.inputs) > 1:
            reason = "combines two values that depend on the input, so it has no global constant"
        else:
            reason = "has no rule for these operands"
        return (
            f"The model has no known Lipschitz constant: {step.op.where} {reason}. If you know "
            "one for a function around it that uses no learned weights, give it with "
            "lipmargin.declare_lipschitz. The norms of the layers work without it."
        )

    @property
    def width(self) -> int:
        """The most numbers that one example takes between two steps."""
        return max(value.size for value in (self.model.input, *self.steps)) // self.model.batch_size

    @property
    def is_chain(self) -> bool:
        """Whether it is matrices and fixed maps in a row, with nothing learned between them."""
        slopes = any(getattr(layer.operator, "one_sided", False) for layer in self.layers)
        joins = any(len(step.inputs) > 1 for step in self.steps.values())
        return not (self.biases or slopes or joins)

    @property
    def is_relu_chain(self) -> bool:
        """Whether it is a chain with nothing but ReLUs between its layers."""
        return self.is_chain and all(
            step.layer is not None
            or step.op.name in _RESHAPING
            or (step.op.name == "max" and any(value.fill == 0 for value in step.op.inputs))
            for step in self.steps.values()
        )


def _read_steps(model: Model) -> dict[Value, Step]:
    """Works back from the logits, so that the largest part ending in each value is the one read."""
    ops = [op for op in model.program.ops if op.outputs[0] in model.data]
    found: dict[Value, Step] = {}
    for op in ops:
        if op.outputs[0] not in found:
            for layer in layers.foldings(layers.read_layer(model, op)):
                found[layer.output] = steps.of_layer(layer)
    primitives = {
        op.outputs[0]: steps.of_primitive(model, op) for op in ops if op.outputs[0] not in found
    }
    composite = any(
        not s.has_rule or (s.op.name == "max" and s.inputs[1:]) for s in primitives.values()
    )
    finder = patterns.Finder(model) if composite else None
    for part in model.program.declared:
        used = part.output in model.data and part.output not in part.inputs
        if used and (step := steps.of_declared(model, part)):
            found[part.output] = step

    wanted, read = {model.output}, {}
    for op in reversed(ops):
        for output in filter(wanted.__contains__, reversed(op.outputs)):
            match = output not in found and finder and finder.find(output)
            step = steps.of_match(model, op, match) if match else found.get(output)
            read[output] = step if step and step.has_rule else primitives[op.outputs[0]]
            wanted.update(read[output].inputs)
    return dict(reversed(read.items()))


def read_network(apply_fn: Callable, params: Any, example: Any) -> tuple[Network, Weights]:
    model, weights = read_model(apply_fn, params, example)
    separate = batch.values_with_separate_examples(model)
    network = Network(model, _read_steps(model))
    if not network.layers:
        raise ValueError(
            "The model has no layers: no real matrix, kernel or learned scale is applied to its "
            f"input outside `cond` and `while_loop`. {network.obstacle or ''}".strip()
        )
    lost = [step for output, step in network.steps.items() if output not in separate]
    if lost and not network.obstacle:
        raise ValueError(
            f"Cannot tell whether the model mixes the examples of a batch: {lost[0].op.where}. "
            "A declared function must keep its input's axes up to the batch axis."
        )
    return network, weights
