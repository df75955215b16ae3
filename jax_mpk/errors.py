"""The errors that the compiler raises."""


class UnsupportedError(NotImplementedError):
    """The step does something that a megakernel cannot. The message says what, where, and the cure."""


class PlanError(RuntimeError):
    """The verifier rejected a plan. This is a fault of the compiler, never of the user's step."""
