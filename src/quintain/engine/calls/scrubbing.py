"""Keeps a UDF's secrets out of the errors that it raises, which are printed and stored."""

import inspect
import types
from weakref import WeakKeyDictionary

from quintain import private
from quintain.engine.udfs.udf import Udf

_secrets: WeakKeyDictionary[Udf, set[str]] = WeakKeyDictionary()


def scrubbed(text: str, udf: Udf | None) -> str:
    """Hides the secrets in a message: the UDF's own, and whatever else looks like one."""
    if udf is not None and udf not in _secrets:
        _secrets[udf] = _secrets_of(udf)
    return private.scrub(text, _secrets[udf] if udf is not None else ())


def scrub_in_place(error: BaseException | None, udf: Udf | None) -> None:
    """Scrubs an error and its causes, since Python prints those below any error that nobody catches."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if any(type(part) is str and scrubbed(part, udf) != part for part in error.args):
            error.args = tuple(scrubbed(part, udf) if type(part) is str else part for part in error.args)
        error = error.__cause__ or error.__context__


def _secrets_of(udf: Udf) -> set[str]:
    """Looks through the UDF's parameters, and the constants of its class, its closure and its module."""
    function = udf.function.__call__ if inspect.isclass(udf.function) else udf.function
    values = list(udf.arguments().items())
    if not udf.built_in:
        values += vars(udf.function).items() if inspect.isclass(udf.function) else ()
        if inspect.isfunction(function):
            values += list(function.__globals__.items())
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            values += [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
    return {secret for name, value in values if not name.startswith("__") for secret in private.secrets_in(name, value)}
