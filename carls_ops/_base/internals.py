"""All that leans on what TensorFlow and Keras do not promise.

Neither tells an op what a gradient was asked for, nor a layer what its optimizer does. So we wrap
the few functions that know. Each wrapper only passes the call on unless a table is involved.

Importing this checks the functions and classes, so a release that moves one fails here.
"""

import contextlib
import functools
import inspect
import pkgutil
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

F = TypeVar("F", bound=Callable[..., Any])


def _moved(what: str) -> ImportError:
    return ImportError(
        f"carls-ops relies on {what}, which TensorFlow {tf.__version__} with Keras "
        f"{keras.__version__} does not have. Install versions that docs/building.md lists."
    )


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _moved(name) from error


_HAS_KERAS = keras.backend.backend() == "tensorflow"
_TF = "tensorflow.python"
_FUNCTIONS = f"{_TF}.eager.polymorphic_function.concrete_function"
# The functions that `around` can wrap.
_SEAMS = {
    "tape starts": "tensorflow:GradientTape._push_tape",
    "tape stops": "tensorflow:GradientTape._pop_tape",
    "gradient": "tensorflow:GradientTape.gradient",
    "jacobian": "tensorflow:GradientTape.jacobian",
    "batch jacobian": "tensorflow:GradientTape.batch_jacobian",
    "graph gradient": f"{_TF}.ops.gradients_util._GradientsHelper",
    "function call": f"{_FUNCTIONS}:ConcreteFunction._call_flat",
    "new optimizer": "keras.src.optimizers.base_optimizer:BaseOptimizer.__init__",
    "apply": "keras:Optimizer.apply",
    "clip": "keras:Optimizer._clip_gradients",
    "scale": "keras:Optimizer.scale_loss",
    "scaled apply": "keras.optimizers:LossScaleOptimizer.apply",
    "dynamic scale": "keras.optimizers:LossScaleOptimizer.scale_loss",
    "fit": "keras:Model.fit",
    "evaluate": "keras:Model.evaluate",
    "step function": "keras:Model._make_function",
    "loss": "keras:Model.compute_loss",
    "metrics": "keras:Model.metrics",
    "monitor": "keras.callbacks:EarlyStopping._set_monitor_op",
    "inputs": "keras.src.models.functional:Functional._convert_inputs_to_tensors",
    "sequential build": "keras:Sequential.build",
    "weights": "keras:Layer.weights",
    "children": "keras:Layer._trackable_children",
    "get state": "keras:Model.get_state_tree",
    "set state": "keras:Model.set_state_tree",
    "clone function": "keras.src.models.cloning._wrap_clone_function",
    "load weights": "keras.src.saving.saving_lib.load_weights_only",
}


def around(*seams: str) -> Callable[[F], F]:
    """Has the decorated function called in their place, with the original as its first argument.

    Its parameters after the next, which as a rule is `self`, must have the original's names.
    """

    def install(wrapper: F) -> F:
        # Our layers refuse Keras's other backends, whose models have other functions.
        for seam in (own for own in seams if _HAS_KERAS or "keras" not in _SEAMS[own]):
            _wrap(_SEAMS[seam], wrapper)
        return wrapper

    return install


def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _wrap(path: str, wrapper: Callable[..., Any]) -> None:
    owner_name, _, name = path.rpartition(".")
    owner = _find(owner_name)
    owner = next((base for base in getattr(owner, "__mro__", ()) if name in vars(base)), owner)
    found = vars(owner).get(name)
    original = found.fget if isinstance(found, property) else found
    expected = inspect.getfullargspec(wrapper).args[2:]
    if not callable(original) or _parameters_of(original)[1:][: len(expected)] != expected:
        raise _moved(f"{path}({', '.join(['...', *expected])})")

    # With the original's module, AutoGraph leaves it alone too.
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, found.getter(wrapped) if isinstance(found, property) else wrapped)


# TensorFlow

_op_list = _find("tensorflow.core.framework.op_def_pb2:OpList")
_session = _find(f"{_TF}.client.pywrap_tf_session")
_generate_wrappers = _find(f"{_TF}.framework._pywrap_python_op_gen:GetPythonWrappers")
_eager_tensor = _find(f"{_TF}.framework.ops:EagerTensor")
_placeholder_for = _find(
    "tensorflow.core.function.capture.capture_container:FunctionCaptures._create_placeholder_helper"
)
_dispatch_context = _find(
    f"{_TF}.distribute.coordinator.coordinator_context:get_current_dispatch_context"
)
ops_with_gradients = _find(f"{_TF}.framework.ops:gradient_registry.list")
any_tape_watches = _find(f"{_TF}.eager.record:should_record_backprop")
StatusError = _find(f"{_TF}.eager.core:_NotOkStatusException")
error_of_code = _find(f"{_TF}.framework.errors_impl:exception_type_from_error_code")
save_context = _find(f"{_TF}.saved_model.save_context:save_context")
register_checkpoint_saver = _find(f"{_TF}.saved_model.registration:register_checkpoint_saver")
_find(f"{_TF}.saved_model.registration:validate_restore_function")
TensorProto = _find("tensorflow.core.framework.tensor_pb2:TensorProto")
with_constants = _find(f"{_TF}.framework.convert_to_constants:convert_variables_to_constants_v2")
pruned = _find(f"{_TF}.framework.graph_util_impl:extract_sub_graph.__wrapped__")
_op_callbacks = _find(f"{_TF}.framework.op_callbacks")
if "src_graph" not in _parameters_of(_find(_SEAMS["graph gradient"])):
    raise _moved(f"{_SEAMS['graph gradient']}(..., src_graph)")
# Our code branches on no tensor, and AutoGraph would take seconds to convert it.
_autograph = _find(f"{_TF}.autograph.core.config")
_autograph.CONVERSION_RULES += (_find(f"{_autograph.__name__}:DoNotConvert")("carls_ops"),)
# Our classes override these.
for _hook in (
    "serialize_to_tensors",
    "restore_from_tensors",
    "trackable_children",
    "lookup_dependency",
):
    _find(f"tensorflow:Module._{_hook}")


def wrap_ops(prefix: str, module_name: str) -> Any:
    """As `tf.load_op_library`, which would miss the ops if carls_lite had loaded them first."""
    listed = _session.TF_GetAllOpList()
    every = _op_list.FromString(_session.TF_GetBuffer(listed))
    _session.TF_DeleteBuffer(listed)
    ours = _op_list(op=[op for op in every.op if op.name.startswith(prefix)])
    module = types.ModuleType(module_name)
    exec(_generate_wrappers(ours.SerializeToString()), vars(module))
    for name in [name for name in vars(module) if re.fullmatch(r"carls_\w+(?<!_fallback)", name)]:
        setattr(module, name, _with_plain_errors(getattr(module, name)))
    sys.modules[module_name] = module
    return module


def _with_plain_errors(op: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow puts the name of a function of its own before an eager op's message."""

    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return op(*arguments, **options)
        except tf.errors.OpError as error:
            error._message = re.sub(
                r"^\{\{function_node \S+\}\} | \[Op:\w+\] name: $", "", error.message
            )
            raise

    return functools.wraps(op)(call)


def host_integers(values: Sequence[int]) -> tf.Tensor:
    """As an eager `tf.constant`, in a quarter of its time, and in a trace too."""
    return _eager_tensor(values, None, tf.int64.as_datatype_enum)


def current_graph() -> tf.Graph | None:
    """Returns the graph that is being traced, from inside its loops and branches too."""
    return None if tf.executing_eagerly() else around_control_flow(tf.compat.v1.get_default_graph())


def around_control_flow(graph: tf.Graph) -> tf.Graph:
    while graph.building_function and graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


def new_capture(graph: tf.Graph, value: tf.Tensor) -> tf.Tensor:
    """Makes `value` an input of a function, where `graph.capture` would make it a constant."""
    return _placeholder_for(graph.function_captures, graph, value, "ticket")


def capture_handle(graph: tf.Graph, handle: tf.Tensor) -> tf.Tensor:
    # A control-flow gradient graph would take a bare handle for a tensor of its forward graph, so
    # it gets a fresh one.
    if not hasattr(graph, "_forward_graph"):
        return handle
    with graph.outer_graph.as_default():
        outer = tf.identity(capture_handle(graph.outer_graph, handle))
    return graph.capture(outer)


def is_persistent(tape: tf.GradientTape) -> bool:
    return tape._persistent


def ps_task_count(strategy: tf.distribute.ParameterServerStrategy) -> int:
    return strategy.extended._num_ps


def replica_graph() -> tf.Graph | None:
    """Returns the graph that this thread was started in, if it is a mirrored replica's."""
    return getattr(threading.current_thread(), "graph", None)


def is_dispatching() -> bool:
    """Whether this thread sends a cluster coordinator's functions to a worker."""
    return _dispatch_context() is not None


def is_restore_asking() -> bool:
    """Whether a saver's predicate, which calls this, is asked about restoring and not saving."""
    return sys._getframe(2).f_code.co_name == "validate_restore_function"


# Keras

_KerasSaveable: Any = _find("keras.src.saving.keras_saveable:KerasSaveable")
Functional = _find("keras.src.models.functional:Functional")
_find("keras.callbacks:ModelCheckpoint._save_model")
_keras_state = _find("keras.src.backend.common.global_state:get_global_attribute")


class Saveable(_KerasSaveable):
    """Keras saves such an object wherever in a model it is an attribute, and only once."""

    def _obj_type(self) -> str:
        return "Layer"


def calling_layers() -> Iterator[keras.Layer]:
    """Yields the layers whose `call` is running in this thread, innermost first."""
    for scope in reversed(_keras_state("name_scope_stack") or ()):
        if isinstance(scope.caller, keras.Layer):
            yield scope.caller


@contextlib.contextmanager
def noting_layers(layer_of: dict[str, str]) -> Iterator[None]:
    """Returns a block that notes the layer which makes each op of a graph, by their names."""

    def note(*_: Any, op_name: str | None = None, graph: Any = None) -> None:
        if op_name and (layer := next(calling_layers(), None)):
            layer_of.setdefault(op_name, layer.name)

    _op_callbacks.add_op_callback(note)
    try:
        yield
    finally:
        _op_callbacks.remove_op_callback(note)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def take_any_arguments(layer: keras.Layer) -> None:
    """Keras's conversion would refuse arrays of strings."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def containers_of(layer: keras.Layer) -> dict[str, Any]:
    """Returns the lists, dicts and tuples that its user has given it as attributes."""
    return {
        name: value
        for name, value in vars(layer).items()
        if name != "_layers" and (name in layer._tracked or isinstance(value, tuple))
    }


def attributes_of(holder: tf.Module | keras.Layer) -> dict[str, Any]:
    """Leaves out TensorFlow's own lists of the others."""
    return {name: value for name, value in vars(holder).items() if not name.startswith("_self_")}


def borrow(weight: keras.Variable, lender: keras.Variable, path: str) -> None:
    """In place of its `__init__`, makes a weight an untrainable one with another's value."""
    vars(weight).update(vars(lender), _trainable=False, _name=path.rpartition("/")[2], _path=path)


def built_shapes(layer: keras.Layer) -> list[Any]:
    return list((layer._build_shapes_dict or {}).values())


def added_losses(layer: keras.Layer) -> list[tf.Tensor]:
    """Returns the list itself, to which `add_loss` appends."""
    return layer._losses


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return model._compile_config.config if model.compiled else {}


def optimizers_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return bool(optimizer.weight_decay) and optimizer._use_weight_decay(variable)


def schedule_of(optimizer: keras.Optimizer) -> Any:
    """Returns the schedule of the learning rate, or `None`."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


def origin_of(tensor: keras.KerasTensor) -> tuple[keras.Operation | None, list[keras.KerasTensor]]:
    """Returns the operation that made a symbolic tensor, and what it was given."""
    if not hasattr(tensor, "_keras_history"):
        return None, []
    operation, node, _ = tensor._keras_history
    return operation, operation._inbound_nodes[node].input_tensors


def calls_in(model: keras.Model) -> Iterator[tuple[keras.Operation, list[keras.KerasTensor]]]:
    """Yields each call of a layer in a Functional model, with its symbolic inputs."""
    for nodes in model._nodes_by_depth.values():
        yield from ((node.operation, node.input_tensors) for node in nodes)


def functional_of(layer: keras.Operation) -> keras.Model | None:
    """Returns the Functional model that a layer is, or that a Sequential is built on."""
    if isinstance(layer, keras.Sequential):
        return layer._functional
    return layer if isinstance(layer, Functional) else None


def sequence_of(model: keras.Sequential) -> list[keras.Layer]:
    """Returns the list itself of its layers, with its `InputLayer` if it has one."""
    return model._layers


def is_saving_legacy_format() -> bool:
    return _keras_state("use_legacy_config", False)


def loaded_objects() -> dict[Any, Any] | None:
    """Returns a dict that lasts as long as the running `load_model`, if one runs."""
    return _keras_state("shared_objects/id_to_obj_map")


def warn(message: str) -> None:
    """Warns at the user's own line."""
    frame, level = sys._getframe(), 1
    libraries = "carls_ops", "keras", "tensorflow"
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in libraries:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
