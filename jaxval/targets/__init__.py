"""Finds a kernel and calls it.

naming, importing      from MODULE:FUNCTION to a kernel, and back
interface, libraries   what a kernel takes, as its signature and its code show
direct, compiled       the kernel as it is, or under `jit`
handing, guards, giant how its inputs lie in memory
runtimes               LiteRT and ONNX Runtime as kernels
device, configuration  what surrounds a call, as do cache and module_state
"""
