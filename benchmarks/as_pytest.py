"""The `acl` suite as a pytest module."""

import jaxval.testing

test_acl = jaxval.testing.for_pytest(suite="acl")
