"""The `acl` suite as an absltest module."""

from absl.testing import absltest

import jaxval.testing


class AclTest(absltest.TestCase):
    test_acl = jaxval.testing.for_absl(suite="acl")


if __name__ == "__main__":
    absltest.main()
