"""Every use of a private Keras interface. A contract test fails if a Keras release changes one of them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import keras
from keras.src.backend.common import global_state
from keras.src.layers.layer import CallContext

# (operation, a function that applies it, its only input) -> its output
Visitor: TypeAlias = Callable[[Any, Callable[[Any], Any], Any], Any]

_CALL_CONTEXT = "current_call_ctx"


@contextlib.contextmanager
def use_inference_mode() -> Iterator[None]:
    """Acts as an enclosing layer called with `training=False`, which every layer called inside inherits."""
    previous, context = global_state.get_global_attribute(_CALL_CONTEXT), CallContext(entry_layer=None)
    context.set_value("training", False)
    global_state.set_global_attribute(_CALL_CONTEXT, context)
    try:
        yield
    finally:
        global_state.set_global_attribute(_CALL_CONTEXT, previous)


def flatten_layers(model: object) -> list[keras.Layer]:
    """Returns a layer and all its sublayers, outermost first. Any other object has none."""
    return model._flatten_layers() if isinstance(model, keras.Layer) else []


def assign_unchecked(variable: keras.Variable, value: Any) -> None:
    """The checks in `assign`, over all of a model's variables, take longer than a training step on a GPU."""
    variable._direct_assign(value)


def run_graph(model: keras.Model, visit: Visitor, inputs: Any) -> Any:
    """Evaluates a functional model, passing each operation with one input and one output to `visit`."""
    graph = getattr(model, "_functional", None) or model
    if not hasattr(graph, "_nodes_by_depth") or len(graph.inputs) != 1:
        return model(inputs)
    values = {id(graph.inputs[0]): inputs}

    def apply(node: Any, replacement: Any = None) -> Any:
        args, kwargs = node.arguments.fill_in(
            values if replacement is None else {id(node.input_tensors[0]): replacement}
        )
        return node.operation(*args, **kwargs)

    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in (node for node in graph._nodes_by_depth[depth] if not node.is_input):
            if len(node.input_tensors) != 1 or len(node.outputs) != 1:
                outputs = apply(node)
            elif isinstance(node.operation, keras.Model):
                outputs = run_graph(node.operation, visit, values[id(node.input_tensors[0])])
            else:
                outputs = visit(node.operation, functools.partial(apply, node), values[id(node.input_tensors[0])])
            values.update(zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=True))
    return values[id(graph.outputs[0])]


class VariableScope(keras.StatelessScope):
    """Inside it, variables read as `values` say, and assignments are recorded but not applied.

    Other variables read as in the enclosing scope. With `reseed`, a random-number generator starts from
    `reseed(n)`, where n counts the variables read so far.
    """

    def __init__(
        self, values: Iterable[tuple[keras.Variable, Any]] = (), reseed: Callable[[int], Any] | None = None
    ) -> None:
        super().__init__(list(values))
        self._reseed = reseed
        self.read_variables: dict[int, keras.Variable] = {}
        self.written_variables: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Any:
        key = id(variable)
        self.read_variables[key] = variable
        if key not in self.state_mapping:
            if self._reseed and variable.name == "seed_generator_state":
                self.state_mapping[key] = keras.ops.cast(self._reseed(len(self.read_variables)), variable.dtype)
            elif self.original_scope is not None:
                return self.original_scope.get_current_value(variable)
        return self.state_mapping.get(key)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.written_variables[id(update[0])] = update[0]

    def get_updates(self) -> list[Any]:
        """Returns the values last assigned, in the order of `written_variables`."""
        return [self.state_mapping[key] for key in self.written_variables]
