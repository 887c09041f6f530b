"""The inputs that a case stands for.

Each `*_fills` module declares its fills in the registry as it is imported.
"""

from jaxval.cases import (  # noqa: F401
    any_type_fills,
    code_fills,
    extreme_fills,
    factor_fills,
    float_fills,
    pair_fills,
    product_fills,
    row_fills,
    spec_fills,
)
