"""The operators in JAX, jitted. Each has the signature of its namesake in `jaxval.reference`.

Inputs go by position, as arrays or QArrays, and attributes by keyword. Many operators share these:

- `mixed_precision`: half types accumulate in float32 and round once. False lets every step round.
- `out_qinfo`: the quantization of the output. By default it is that of the first input.
- `arithmetic`: None rounds the real result once, to the nearest code. A name such as `acl` or
  `litert` asks for that library's codes, bit for bit.
"""

# Each module exports only its operators: `jitted` lists them in its `__all__`.
from jaxval.ops.binary import *  # noqa: F403
from jaxval.ops.block_scaling import *  # noqa: F403
from jaxval.ops.conversion import *  # noqa: F403
from jaxval.ops.convolution import *  # noqa: F403
from jaxval.ops.dynamic import *  # noqa: F403
from jaxval.ops.indexing import *  # noqa: F403
from jaxval.ops.linear import *  # noqa: F403
from jaxval.ops.movement import *  # noqa: F403
from jaxval.ops.normalization import *  # noqa: F403
from jaxval.ops.pooling import *  # noqa: F403
from jaxval.ops.reduction import *  # noqa: F403
from jaxval.ops.resampling import *  # noqa: F403
from jaxval.ops.scanning import *  # noqa: F403
from jaxval.ops.shaping import *  # noqa: F403
from jaxval.ops.unary import *  # noqa: F403
from jaxval.ops.weighting import *  # noqa: F403
