"""What the interpreter raises."""


class UnsoundInterpreter(RuntimeError):
    """The installed Triton's interpreter cannot be made to compute like a GPU."""


class OutOfBounds(Exception):
    """A kernel touched memory outside the tensor that its pointer came from."""


class CannotInterpret(Exception):
    """A kernel uses something that only a GPU can run. It says nothing about whether the kernel is right."""
