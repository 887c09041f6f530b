"""The inputs that a case stands for. Modules declare their fills in the registry on import."""

from jaxval.cases import joint_fills, reduction_fills, row_fills, spec_inputs  # noqa: F401
