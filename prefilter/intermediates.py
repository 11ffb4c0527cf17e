"""Reads intermediate values from the trace of any function, whatever layers or operations it is written with."""

from collections.abc import Callable

import numpy as np

from prefilter import backend
from prefilter.backend import Tensor

if backend.IS_TENSORFLOW:
    import tensorflow as tf
else:
    import jax


def trace_matrices(
    function: Callable[[Tensor], Tensor], inputs: Tensor, column_counts: tuple[int, ...]
) -> list[Tensor]:
    """Returns `function(inputs)`, then each intermediate float matrix with one of `column_counts`, last first.

    The values are differentiable. On TensorFlow, the call must be inside a trace.
    """
    return (_trace_tensorflow if backend.IS_TENSORFLOW else _trace_jax)(function, inputs, column_counts)[::-1]


def _trace_tensorflow(
    function: Callable[[Tensor], Tensor], inputs: Tensor, column_counts: tuple[int, ...]
) -> list[Tensor]:
    inputs = tf.identity(inputs)
    first_index = len(inputs.graph.get_operations())
    output = function(inputs)
    dependent_names, matrices = {inputs.name}, []
    for operation in inputs.graph.get_operations()[first_index:]:
        if any(tensor.name in dependent_names for tensor in operation.inputs):
            dependent_names.update(tensor.name for tensor in operation.outputs)
            for tensor in operation.outputs:
                if tensor.dtype.is_floating and tensor.shape.rank == 2 and tensor.shape[1] in column_counts:
                    matrices += [tensor] if tensor.shape[0] in (None, inputs.shape[0]) else []
    return [*matrices, output]


def _trace_jax(function: Callable[[Tensor], Tensor], inputs: Tensor, column_counts: tuple[int, ...]) -> list[Tensor]:
    traced = jax.make_jaxpr(lambda x: function(x))(inputs)  # A new function, because JAX caches traces.
    shapes = [(len(inputs), count) for count in column_counts]
    dependent_ids, matrices = set(map(id, traced.jaxpr.invars)), []
    for equation in traced.jaxpr.eqns:
        if not dependent_ids.isdisjoint(map(id, equation.invars)):
            dependent_ids.update(map(id, equation.outvars))
            for variable in equation.outvars:
                is_float = jax.numpy.issubdtype(variable.aval.dtype, np.floating)
                matrices += [variable] if is_float and variable.aval.shape in shapes else []
    return jax.core.eval_jaxpr(traced.jaxpr.replace(outvars=[*matrices, *traced.jaxpr.outvars]), traced.consts, inputs)
