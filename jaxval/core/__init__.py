"""Plain values shared by every layer. No tensor arithmetic, and nothing here loads JAX.

The shared names for annotations stand beside what they describe:

    quantized   Array, Tensor, HostTensor, DeviceTensor
    attributes  Attrs, AttrValue, Sizes, Padding
    call        Shape, Shapes
    encoding    Json, JsonObject
"""
