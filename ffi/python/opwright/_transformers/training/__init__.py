"""What the replacements run in a pass that will be differentiated.

`products` multiplies by the very values of a frozen weight, with the low-rank updates of its adapters.
`networks` has the gate between two such products, and the experts. `recomputation` lets them keep less for
the backward pass, and `logits` puts an output layer off until it meets its loss.
"""
