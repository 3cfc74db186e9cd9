"""Runs a graph as another runtime would see it: written as ONNX, in ONNX Runtime."""

import onnx
import pytest

from fissile.formats.onnx.write import to_onnx


def run_written(graph, feeds, *, optimised=False, exact=True):
    """The outputs, once the model has passed the full checker with the graph's own names."""
    runtime = pytest.importorskip("onnxruntime")
    model = to_onnx(graph, exact=exact)
    onnx.checker.check_model(model, full_check=True)
    assert [x.name for x in model.graph.input] == [x.name for x in graph.inputs]
    assert [x.name for x in model.graph.output] == list(graph.outputs)
    assert {node.domain for node in model.graph.node} <= {""}

    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimised:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip(graph.outputs, session.run(None, dict(feeds)), strict=True))


def op_types(graph, **options):
    return [node.op_type for node in to_onnx(graph, **options).graph.node]
