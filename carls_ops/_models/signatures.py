"""Names the arguments, inputs and outputs of an exported function."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from carls_ops._backends import stock

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_SEARCH_RESULT = re.compile(rf"{stock.SEARCH_RESULT}(keys|scores)(_\d+)?$")


@dataclasses.dataclass(frozen=True)
class Traced:
    """A concrete function, with the name and the specs of each argument."""

    concrete: Any
    names: Sequence[str]
    specs: Sequence[Any]

    def endpoint(self) -> Any:
        """Returns a `tf.function`, which unlike a concrete one takes lists too once loaded."""

        def serve(*args: Any) -> Any:
            return self.concrete(*args)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in self.names]
        serve.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return tf.function(serve, input_signature=self.specs, autograph=False)

    def signature(self, input_names: Sequence[str]) -> Any:
        """Returns a concrete function from named dense tensors to a flat dict."""
        specs = list(self.specs)

        def serve(*tensors: tf.Tensor) -> dict[str, Any]:
            args = tf.nest.pack_sequence_as(specs, tensors, expand_composites=True)
            return self._named_outputs(self.concrete(*args))

        inputs = self._named_inputs(input_names)
        return tf.function(serve, input_signature=inputs, autograph=False).get_concrete_function()

    def _named_inputs(self, given: Sequence[str]) -> list[tf.TensorSpec]:
        inputs = []
        for number, (path, spec) in enumerate(_leaves(list(self.specs))):
            keys = [key for key in path if isinstance(key, str)]
            candidates = [*given[number : number + 1], *keys[-1:], self.names[path[0]]]
            name = getattr(spec, "name", None) or _node_name(candidates)
            # TensorFlow numbers the names that repeat, as those of a ragged tensor's parts do.
            parts = tf.nest.flatten(spec, expand_composites=True)
            inputs += [tf.TensorSpec(part.shape, part.dtype, name) for part in parts]
        return inputs

    def _named_outputs(self, outputs: Any) -> dict[str, Any]:
        if hasattr(outputs, "_asdict"):
            outputs = outputs._asdict()
        aliases = {}
        if not isinstance(outputs, Mapping):
            flat = [part for part in tf.nest.flatten(outputs, True) if part is not None]
            aliases = {name: flat[place] for name, place in _search_results(self.concrete).items()}
            outputs = {"output": list(outputs) if isinstance(outputs, Sequence) else [outputs]}
        named = [("_".join(map(str, path)), part) for path, part in _leaves(outputs)]
        if len(dict(named)) < len(named):
            names = [name for name, _ in named]
            raise ValueError(
                f"The model's outputs would be named {names}. Rename one that repeats."
            )
        return dict(named) | aliases


def argument_names(function: Callable[..., Any], number: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL][:number]
    return names + [f"args_{place}" for place in range(number - len(names))]


def _node_name(candidates: list[str]) -> str:
    """Returns the first that begins with a letter, with `_` for what a node's name cannot hold."""
    names = (re.sub(r"\W", "_", name, flags=re.ASCII) for name in candidates)
    return next((name for name in names if name[:1].isalpha()), "inputs")


def _leaves(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Returns each leaf's path and the leaf, in the order of `tf.nest`."""
    paths = tf.__internal__.nest.yield_flat_paths(structure)
    return list(zip(paths, tf.nest.flatten(structure), strict=True))


def _search_results(concrete: Any) -> dict[str, int]:
    """Returns which outputs are the `keys` and the `scores` of a search, if there is just one."""
    library = {
        inner.signature.name: inner for inner in concrete.graph.as_graph_def().library.function
    }
    places = {}
    searches = set()
    for place in range(len(concrete.outputs)):
        source = _source_of(concrete.function_def, place, library)
        if found := _SEARCH_RESULT.search(source):
            places[found[1]] = place
            searches.add((source[: found.start()], found[2]))
    return places if len(searches) == 1 else {}


def _source_of(function: Any, place: int, library: Mapping[str, Any]) -> str:
    """Follows an output back through calls and copies, and returns the path of its node."""
    nodes = {node.name: node for node in function.node_def}
    tensor = function.ret[function.signature.output_arg[place].name]
    while (node := nodes.get(tensor.partition(":")[0])) and not _SEARCH_RESULT.search(node.name):
        if node.op.endswith("PartitionedCall"):
            called = library[node.attr["f"].func.name]
            return f"{node.name}/{_source_of(called, int(tensor.rpartition(':')[2]), library)}"
        if node.op != "Identity":
            break
        tensor = node.input[0]
    return tensor.partition(":")[0]
