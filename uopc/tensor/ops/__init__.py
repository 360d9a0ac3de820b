"""The methods of `Tensor`, one family to a module.

Each family is a class `XOps(TensorBase)` with no state, and `Tensor` inherits from all of them.
No family derives from another: `base.py` has what they share, and declares the methods that one
family calls on another. A public method checks its arguments and then calls the base's unchecked
primitives, which have gradient rules. An op that needs a cheaper or more stable gradient passes
`_apply` a function that builds its UOps, together with its own rule.
"""
