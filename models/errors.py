"""The error that loading raises."""


class CheckpointError(Exception):
    """A checkpoint cannot be used. The message is one sentence: the cause, and the cure if there is one."""


def first_line(error: BaseException) -> str:
    """Another library's message, cut down to fit inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
