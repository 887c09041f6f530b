"""The operators, jitted. Each has the signature of its namesake in `jaxval.reference`."""

from jaxval.ops.binary import *  # noqa: F403
from jaxval.ops.conversion import *  # noqa: F403
from jaxval.ops.convolution import *  # noqa: F403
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
