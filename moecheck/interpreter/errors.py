"""What the interpreter raises."""


class UnsoundInterpreter(RuntimeError):
    """The installed Triton's interpreter cannot be made to compute like a GPU."""


class OutOfBounds(Exception):
    """A kernel touched memory outside the tensor that its pointer came from."""
