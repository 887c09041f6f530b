"""The inputs that a case stands for. Modules declare their fills in the registry on import."""

from jaxval.cases import pair_fills, product_fills, reduction_fills, row_fills, spec_inputs  # noqa: F401
