"""The backward pass of each torch operator that has one, in terms of the other operators.

A rule takes a `Pass` and the gradient of each output, and returns gradients by the names of the
parameters. It may leave out those that are not needed. One that is needed and left out is an error.
"""

from . import attention, elementwise, networks, norms, products, routing
from .rules import RULES, Pass

__all__ = ["RULES", "Pass", "attention", "elementwise", "networks", "norms", "products", "routing"]
