"""What a report calls the inputs, the sizes and the fills of an operator."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxval.cases.meanings import meaning
from jaxval.catalog.record.contract import Contract
from jaxval.core.call import Shapes


@dataclass(frozen=True, kw_only=True, eq=False)
class Wording(Contract):
    describe_fill: Callable[[str, Shapes, str], str] = lambda fill, _, dtype: meaning(fill, dtype)
    """Takes the name of a fill, the shapes and the dtype."""
    describe_sizes: Callable[[Shapes], str] = lambda shapes: ""
    """The size of each dimension that has a name."""
    input_labels: tuple[str, ...] = ()
    """The names of the inputs, if they are not those in the signature."""

    def input_name(self, position: int) -> str:
        """What messages and reports call an input."""
        labels = self.input_labels
        return labels[position] if position < len(labels) else super().input_name(position)
