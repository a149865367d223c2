"""Input types: how a user's data becomes the arrays that a network takes.

A run fits one `InputType` on its training data and saves it. Prediction encodes new data with the same
object. To add an input type, subclass `InputType`, list it in `registry.INPUT_TYPES`, and load it in `data/`.
"""
