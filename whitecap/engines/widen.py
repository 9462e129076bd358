"""An fp16 graph as fp32, for CPUs, which have no fast half-precision arithmetic."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def widen_to_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`. Weights stay fp16 on disk, behind casts that the runtime folds as it loads."""
    graph = model.graph
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    del graph.value_info[:]
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.FLOAT16:
                wide = numpy_helper.to_array(attribute.t).astype(np.float32)
                attribute.t.CopyFrom(numpy_helper.from_array(wide))
    for weight in graph.initializer:
        if weight.data_type == TensorProto.FLOAT16:
            name, weight.name = weight.name, f"{weight.name}.fp16"
            graph.node.insert(0, helper.make_node("Cast", [weight.name], [name], to=TensorProto.FLOAT))
    return model
