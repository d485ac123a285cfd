"""What request threads may share of the context variables that the app's import has set."""

import contextvars
import enum
import sys

_IMMUTABLE = (str, bytes, int, float, frozenset, enum.Enum, type(None))


def thread_context() -> contextvars.Context:
    """A context for one of several request threads, with what they can safely share of ours.

    gunicorn's threads share no context, so an object in it, like a Flask app context that the
    import has pushed, must not reach two requests at once.
    """
    context = contextvars.Context()
    decimal = sys.modules.get("decimal")
    for variable, value in contextvars.copy_context().items():
        if decimal and isinstance(value, decimal.Context):
            context.run(variable.set, value.copy())
        elif _is_immutable(value):
            context.run(variable.set, value)
    return context


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)
