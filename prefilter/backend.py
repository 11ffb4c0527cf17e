"""The backend abstraction over TensorFlow and JAX: compilation, gradients, loops and calls of CPU kernels."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops, tree
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

from prefilter import pixels
from prefilter.keras_internals import VariableScope, assign_unchecked

Tensor: TypeAlias = Any

NAME: str = keras.backend.backend()
IS_TENSORFLOW = NAME == "tensorflow"

if IS_TENSORFLOW:
    import tensorflow as tf

    # What differentiating raises at an operation that has no gradient rule.
    NO_GRADIENT_ERRORS: tuple[type[Exception], ...] = (LookupError,)
elif NAME == "jax":
    import jax

    NO_GRADIENT_ERRORS = (jax.errors.TracerArrayConversionError, ValueError)
else:
    raise ImportError(f"Expected KERAS_BACKEND to be tensorflow or jax. Received {NAME}.")

_is_in_own_trace = contextvars.ContextVar("is_in_own_trace", default=False)
_is_differentiating = contextvars.ContextVar("is_differentiating", default=False)
_inlining_lock = threading.RLock()


@functools.cache
def has_accelerator() -> bool:
    if IS_TENSORFLOW:
        return bool(tf.config.get_visible_devices("GPU"))
    return jax.default_backend() != "cpu"


def get_device_name() -> str:
    if not has_accelerator():
        return f"CPU ({get_host_cpu_name()})"
    if IS_TENSORFLOW:
        return tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])["device_name"]
    return jax.devices()[0].device_kind


def has_bfloat16() -> bool:
    """Whether bfloat16 arithmetic is faster than float32 here."""
    if not has_accelerator():
        return IS_TENSORFLOW and any(get_host_cpu_features().get(name) for name in ("avx512bf16", "amx-bf16"))
    if IS_TENSORFLOW:
        gpu = tf.config.get_visible_devices("GPU")[0]
        return tf.config.experimental.get_device_details(gpu).get("compute_capability", (0,)) >= (8,)
    return float(getattr(jax.devices()[0], "compute_capability", 8)) >= 8


def is_traced(*tensors: Tensor) -> bool:
    if IS_TENSORFLOW:
        return not tf.executing_eagerly()
    return any(isinstance(tensor, jax.core.Tracer) for tensor in tensors)


def is_in_own_trace() -> bool:
    """Whether `compile` is tracing. Such a graph is never saved, so it may hold any kernel."""
    return _is_in_own_trace.get()


def should_use_kernel(*tensors: Tensor) -> bool:
    """Whether a filter should run its numba kernel on these tensors, and not its `keras.ops` implementation."""
    return not has_accelerator() and (is_in_own_trace() or not is_traced(*tensors))


def call_kernel(
    kernel: Callable[..., Sequence[np.ndarray]], inputs: Sequence[Tensor], templates: Sequence[Tensor]
) -> list[Tensor]:
    """Runs a pure NumPy function whose outputs, made by `threads.allocate_like`, have the shapes of `templates`."""

    def run(*arrays: Tensor) -> list[np.ndarray]:
        return list(kernel(*(np.ascontiguousarray(array) for array in arrays)))

    if not is_traced(*inputs):
        if IS_TENSORFLOW:
            return [tf.experimental.dlpack.from_dlpack(output.__dlpack__()) for output in run(*inputs)]
        return [ops.convert_to_tensor(output) for output in run(*inputs)]
    if IS_TENSORFLOW:
        outputs = tf.numpy_function(run, inputs, [tf.float32] * len(templates), stateful=False)
        pairs = zip(tf.nest.flatten(outputs), templates, strict=True)
        return [tf.ensure_shape(output, template.shape) for output, template in pairs]
    shapes = [jax.ShapeDtypeStruct(template.shape, np.float32) for template in templates]
    return list(jax.pure_callback(run, shapes, *inputs))


def compile(function: Callable[..., Any], *, exact: bool = False, xla: bool = True) -> Callable[..., Any]:
    """Compiles `function(batch, *others)`, whose arguments are trees of tensors.

    On TensorFlow's CPU path the first axis of everything in `batch` is dynamic, so a new batch
    size costs no new trace. XLA is used on accelerators only: on a CPU it makes convolutions in
    a loop many times slower. Keras variables are read and assigned at each call, on both
    backends. `exact` forbids a GPU's reduced-precision float32 products. A step that spans devices
    must turn `xla` off.
    """

    def traced(*args: Any) -> Any:
        token = _is_in_own_trace.set(True)
        try:
            return function(*args)
        finally:
            _is_in_own_trace.reset(token)

    return _compile_tensorflow(traced, exact, xla) if IS_TENSORFLOW else _compile_jax(traced, exact)


def _compile_jax(function: Callable[..., Any], exact: bool) -> Callable[..., Any]:
    """Finds the Keras variables that `function` uses, and threads them through the compiled code."""
    if exact:
        function = use_full_precision()(function)
    scopes: list[VariableScope] = []

    def discover_variables(*args: Any) -> None:
        with VariableScope() as scope:
            function(*args)
        scopes.append(scope)

    @jax.jit
    def pure(values: list[Tensor], *args: Any) -> tuple[Any, list[Tensor]]:
        with VariableScope(zip(scopes[0].read_variables.values(), values, strict=True)) as scope:
            return function(*args), scope.get_updates()

    def call(*args: Any) -> Any:
        if not scopes:
            jax.eval_shape(discover_variables, *args)
        outputs, updates = pure([variable.value for variable in scopes[0].read_variables.values()], *args)
        for variable, value in zip(scopes[0].written_variables.values(), updates, strict=True):
            assign_unchecked(variable, value)
        return outputs

    return call


def _compile_tensorflow(function: Callable[..., Any], exact: bool, xla: bool) -> Callable[..., Any]:
    graph = tf.function(function, autograph=False, jit_compile=xla and has_accelerator())
    concrete_functions: dict[tuple[Any, ...], Any] = {}
    precision = use_full_precision if exact and has_accelerator() else contextlib.nullcontext

    def call(batch: Any, *others: Any) -> Any:
        batch_tensors, other_tensors = (
            [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(part)] for part in (batch, others)
        )
        key = tuple((tensor.dtype, *tensor.shape.as_list()[1:]) for tensor in batch_tensors)
        if key not in concrete_functions:
            batch_specs = tf.nest.pack_sequence_as(
                batch, [tf.TensorSpec((None, *t.shape[1:]), t.dtype) for t in batch_tensors]
            )
            other_specs = tf.nest.pack_sequence_as(others, [tf.TensorSpec(t.shape, t.dtype) for t in other_tensors])
            concrete_functions[key] = graph.get_concrete_function(batch_specs, *other_specs)
        with tf.init_scope(), precision():  # The scope hides the call from a caller's gradient tape.
            # The public call checks the arguments' structure again, which takes as long as an attack step.
            return concrete_functions[key]._call_flat(
                [*batch_tensors, *other_tensors], concrete_functions[key].captured_inputs
            )

    return call


@contextlib.contextmanager
def use_full_precision() -> Iterator[None]:
    """Disables TF32, which a GPU otherwise uses for float32 matrix products and convolutions."""
    if not IS_TENSORFLOW:
        with jax.default_matmul_precision("highest"):
            yield
        return
    previous = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(previous)


@contextlib.contextmanager
def inline_functions() -> Iterator[None]:
    """Makes each `tf.function` a plain call, without its own trace or XLA compilation. `compile` is unaffected."""
    with _inlining_lock:
        previous = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(previous)


@contextlib.contextmanager
def use_channels_last() -> Iterator[None]:
    """Layers that are created inside take NHWC images, whatever `image_data_format` is in keras.json."""
    previous = keras.config.image_data_format()
    keras.config.set_image_data_format("channels_last")
    try:
        yield
    finally:
        keras.config.set_image_data_format(previous)


def supports_dynamic_batch_size() -> bool:
    """Whether a compiled function takes a new batch size without compiling again."""
    return IS_TENSORFLOW and not has_accelerator()


def value_and_grad(function: Callable[[Any], tuple[Tensor, Any]], inputs: Any) -> tuple[Any, Any]:
    """For `loss, auxiliary = function(inputs)`, returns `auxiliary` and the gradient of the summed loss.

    Where the loss does not depend on `inputs`, the gradient is zero.
    """
    token = _is_differentiating.set(True)
    try:
        return _differentiate(function, inputs)
    finally:
        _is_differentiating.reset(token)


def is_differentiating() -> bool:
    """Whether the caller runs inside `value_and_grad`, so that its gradient will be requested."""
    return _is_differentiating.get()


def _differentiate(function: Callable[[Any], tuple[Tensor, Any]], inputs: Any) -> tuple[Any, Any]:
    if IS_TENSORFLOW:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            loss, auxiliary = function(inputs)
        return auxiliary, tape.gradient(loss, inputs, unconnected_gradients="zero")

    def compute_total_loss(inputs: Any) -> tuple[Tensor, Any]:
        loss, auxiliary = function(inputs)
        return ops.sum(loss), auxiliary

    gradient, auxiliary = jax.grad(compute_total_loss, has_aux=True)(inputs)
    return auxiliary, gradient


def repeat(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """Applies `state = body(index, state)`: a graph loop in a trace, a Python loop outside one."""
    if count > 1 and is_traced(*tree.flatten(state)):
        if not IS_TENSORFLOW:
            return ops.fori_loop(0, count, body, state)
        # XLA differentiates a loop only if its iteration count is declared, which `ops.fori_loop` omits.
        return tf.while_loop(
            lambda *_: True, lambda index, state: (index + 1, body(index, state)), (0, state), maximum_iterations=count
        )[1]
    for index in range(count):
        state = body(index, state)
    return state


def repeat_while(condition: Callable[..., Tensor], body: Callable[..., Any], state: tuple[Tensor, ...]) -> Any:
    """Applies `state = body(*state)` while `condition(*state)`. No gradient passes through the loop."""
    if IS_TENSORFLOW:  # Concurrent iterations would each hold their own intermediate values.
        return tree.map_structure(tf.stop_gradient, tf.while_loop(condition, body, state, parallel_iterations=2))
    return jax.lax.while_loop(lambda values: condition(*values), lambda values: body(*values), state)


def scan(step: Callable[[Any, Any], tuple[Any, Tensor]], state: Any, inputs: Any) -> Tensor:
    """Runs `state, output = step(state, input)` along the first axis and stacks the outputs.

    Each output is shaped like one tensor of `state`. `ops.scan` cannot take a dynamic length on TensorFlow.
    """
    if not IS_TENSORFLOW:
        return jax.lax.scan(step, state, inputs)[1]
    return tf.scan(lambda carry, item: step(carry[0], item), inputs, (state, tree.flatten(state)[0]))[1]


def find_unique_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the unique rows of (N, 2) int32, padded to N under XLA, and each row's index among them."""
    if IS_TENSORFLOW and tf.__internal__.get_enclosing_xla_context() is None:
        unique_keys, inverse = tf.unique(tf.bitcast(pairs, tf.int64))
        return tf.bitcast(unique_keys, tf.int32), inverse
    order = tf.argsort(tf.bitcast(pairs, tf.int64)) if IS_TENSORFLOW else jax.numpy.lexsort(pairs.T)
    row_count, sorted_pairs = ops.shape(pairs)[0], ops.take(pairs, order, axis=0)
    is_new = ops.cast(ops.any(sorted_pairs[1:] != sorted_pairs[:-1], axis=1), "int32")
    inverse = ops.segment_sum(ops.cumsum(ops.pad(is_new, ((1, 0),))), order, row_count)
    return ops.segment_max(pairs, inverse, row_count), inverse


def straight_through(output: Tensor, images: Tensor) -> Tensor:
    """Returns exactly the value of `output`, with the gradient of `images`, a tensor of the same shape (BPDA)."""
    return ops.stop_gradient(output) + (images - ops.stop_gradient(images))


def to_float_pixels(images: Tensor) -> Tensor:
    """Casts a tensor of pixels to float32. uint8 gets the values that `pixels.to_float_images` gives."""
    images = ops.convert_to_tensor(images)
    if keras.backend.standardize_dtype(images.dtype) == "uint8":
        return ops.take(pixels.UNIT_VALUES, ops.cast(images, "int32"))
    return ops.cast(images, "float32")


def is_tensor(value: Any) -> bool:
    if isinstance(value, (np.ndarray, float, int)):
        return False
    return bool(ops.is_tensor(value)) or isinstance(value, keras.Variable)


def to_numpy(structure: Any) -> Any:
    return tree.map_structure(np.asarray, structure)
