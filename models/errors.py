"""The errors that a checkpoint gives rise to."""


class CheckpointError(Exception):
    """A checkpoint cannot be used. The message is one sentence: the cause, and the cure if there is one."""


class ConversationError(CheckpointError):
    """A part of a conversation cannot reach the model. `part` is its path, such as messages[2].content."""

    def __init__(self, part: str, problem: str) -> None:
        super().__init__(part, problem)
        self.part, self.problem = part, problem.rstrip(".")

    def __str__(self) -> str:
        return f"{self.part} cannot be put in the prompt: {self.problem}."


def first_line(error: BaseException) -> str:
    """Another library's message, cut down to fit inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
