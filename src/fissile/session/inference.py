"""`InferenceSession`: a compiled model behind ONNX Runtime's interface."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from fissile.dispatch.cached_source import open_source
from fissile.dispatch.dispatcher import Dispatcher
from fissile.errors import Error
from fissile.formats.metadata import ModelMetadata
from fissile.formats.source import UNNAMED, Source, TensorInfo
from fissile.ir.types import Array
from fissile.options import Options
from fissile.session import environment
from fissile.session.binding import IOBinding
from fissile.session.environment import PROVIDER, OrtMemoryInfo
from fissile.session.errors import InvalidArgument, InvalidProtobuf, NoSuchFile, translated
from fissile.session.refusals import refuse, refused_method
from fissile.session.settings import RunOptions, SessionOptions
from fissile.session.values import OrtValue, type_name

_Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
_async_turns = threading.Semaphore(2)
"""Each run that overlaps another needs an arena and threads of its own."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A size is a number, a symbol, or None if it has neither."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Several threads may run it at once. Other keywords only steer ONNX Runtime's own parts."""

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: SessionOptions | None = None,
        providers: _Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: object,
    ) -> None:
        # Libraries read these private attributes of ONNX Runtime's sessions.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fsdecode(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._providers, self._provider_options = [PROVIDER], {PROVIDER: dict[str, str]()}
        settings = self._sess_options = SessionOptions() if sess_options is None else sess_options
        threads = _threads(settings)
        _warn_of_others(providers)
        source = self._open(path_or_bytes)
        self._inputs = {name: _sized(x, settings._sizes) for name, x in source.inputs.items()}
        self._output_names = listed_outputs(source)
        try:
            shapes, options = _fixed_shapes(source, self._inputs), Options.checked(threads)
            self._dispatcher = Dispatcher(source, shapes, options, checks_scalars=False)
        except Error as error:
            raise translated(error) from None

    def _open(self, model: object) -> Source:
        try:
            return open_source(model, None, {})
        except Error as error:
            is_absent = self._model_path is not None and not os.path.exists(self._model_path)
            raise translated(error, NoSuchFile if is_absent else InvalidProtobuf) from None

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The outputs named, in that order. With none named, all of them in the file's order."""
        names = self._checked(output_names)
        results = self._compute(names, input_feed, None, run_options)
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(partial(self._compute, run_options=run_options))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Array], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls back with the outputs, `user_data`, and an error's text or ""."""
        names, feeds = self._checked(output_names), dict(input_feed)

        def work() -> None:
            try:
                with _async_turns:
                    results, fault = self.run(names, feeds, run_options), ""
            except Exception as error:
                results, fault = [], str(error) or repr(error)
            callback(results, user_data, fault)

        threading.Thread(target=work, name="fissile-async").start()

    def _checked(self, output_names: Iterable[str] | None) -> list[str]:
        outputs = self._dispatcher.outputs
        if isinstance(output_names, str):
            raise InvalidArgument(f"output_names must be a list, such as [{output_names!r}]")
        names = [] if output_names is None else list(output_names)
        for name in names:
            if not isinstance(name, str) or name not in outputs:
                known = ", ".join(map(repr, outputs))
                raise InvalidArgument(f"there is no output {name!r}. The model gives {known}")
        return names or self._output_names

    def _compute(
        self,
        names: Sequence[str],
        feeds: Mapping[str, object],
        out: Mapping[str, Array] | None,
        run_options: RunOptions | None,
    ) -> dict[str, Array]:
        if not (run_options is None or isinstance(run_options, RunOptions)):
            raise InvalidArgument(f"run_options must be fissile.RunOptions, not {run_options!r}")
        cancellation = run_options._cancellation if run_options else None
        direct = None if out or run_options else self._dispatcher.direct
        try:
            if direct and names == self._output_names and (results := direct.run(feeds)):
                return results
            return self._dispatcher.run(feeds, out or None, None, names, cancellation)
        except Error as error:
            raise translated(error) from None

    def get_inputs(self) -> list[NodeArg]:
        return [_described(*named) for named in self._inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [_described(name, self._dispatcher.outputs[name]) for name in self._output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a stored value. Feeding one compiles the model again, once."""
        return [_described(*named) for named in self._dispatcher.source.defaults.items()]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo()] * len(self._inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo()] * len(self._output_names)

    def get_input_epdevices(self) -> list[None]:
        return [None] * len(self._inputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._dispatcher.source.about

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: _Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        _warn_of_others(providers)

    def end_profiling(self) -> str:
        """The name of the profile's file, of which there is none."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def get_tuning_results(self) -> list[object]:
        return []

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        """There is no other provider to fall back to, tune or configure."""

    disable_fallback = enable_fallback = set_tuning_results = _ignore
    set_ep_dynamic_options = release_captured_graph = _ignore
    create_ortvalue_from_shape_and_type = OrtValue.ortvalue_from_shape_and_type
    get_provider_graph_assignment_info = refused_method("get_provider_graph_assignment_info")
    run_with_ortvaluevector = refused_method("run_with_ortvaluevector", "use run_with_ort_values")


def _threads(settings: object) -> int | None:
    """The thread count that the options ask for, once they are known to ask for nothing amiss."""
    if not isinstance(settings, SessionOptions):
        raise InvalidArgument(f"sess_options must be fissile.SessionOptions, not {settings!r}")
    if settings.enable_profiling:
        refuse("enable_profiling", "try `fissile bench --profile`")
    if settings.optimized_model_filepath:
        refuse("optimized_model_filepath", "try `fissile rewrite`")
    is_own = settings.use_per_session_threads
    return (settings.intra_op_num_threads if is_own else environment.global_threads) or None


def _warn_of_others(providers: _Providers) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, tuple | list) else provider
        if name != PROVIDER:
            warnings.warn(f"provider {name!r} is not available; using {PROVIDER}", stacklevel=3)


def _sized(info: TensorInfo, sizes: Mapping[str, int]) -> TensorInfo:
    shape = tuple(sizes.get(n, n) if isinstance(n, str) else n for n in info.shape)
    return replace(info, shape=shape)


def _fixed_shapes(source: Source, inputs: Mapping[str, TensorInfo]) -> dict[str, list[int]] | None:
    """The shapes that overrides changed. None if a size is still symbolic, and so follows calls."""
    shapes = {}
    for name, info in inputs.items():
        sizes = [size for size in info.shape if isinstance(size, int)]
        if not info.ranked or len(sizes) < len(info.shape):
            return None
        if info != source.inputs[name]:
            shapes[name] = sizes
    return shapes


def _described(name: str, x: TensorInfo) -> NodeArg:
    return NodeArg(name, type_name(x.dtype), [None if n == UNNAMED else n for n in x.shape])


def listed_outputs(source: Source) -> list[str]:
    return list(source.listed_outputs or source.outputs)
