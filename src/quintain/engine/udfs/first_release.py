"""The fingerprint as the first release worked it out, so that its columns and checkpoints stay current.

It differs only for a UDF that imports the user's modules in its body, holds a path made from `__file__`, or uses a
package under `pip install --target`. It imports those modules, as that release did when it made the column.
"""

import importlib.util
import sys
import types
from typing import Any

from quintain.engine.executors.user_code import is_outside_environment
from quintain.engine.udfs.fingerprint import Import, Walk, ingredients
from quintain.engine.udfs.udf import Udf


class _FirstReleaseWalk(Walk):
    def is_own_file(self, path: str) -> bool:
        return is_outside_environment(path)

    def home(self, attributes: dict[str, Any]) -> None:
        return None

    def imported(self, function: types.FunctionType, statements: list[Import], names: list[str]) -> dict[str, Any]:
        modules = {}
        for module, members, level in statements:
            name = importlib.util.resolve_name("." * level + module, function.__globals__.get("__package__"))
            top = name.partition(".")[0]
            spec = None if top in sys.modules else importlib.util.find_spec(top)
            places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
            if self.is_own_module(sys.modules.get(top)) or any(self.is_own_file(str(path)) for path in places or ()):
                __import__(name, fromlist=members)
                modules[f"import {module}"] = sys.modules[name]
        return modules


def first_release_ingredients(udf: Udf) -> dict[str, str] | None:
    """Returns the ingredients as 0.1 worked them out, or None if that release could not have run this UDF."""
    try:
        return ingredients(udf, _FirstReleaseWalk)
    except (Exception, SystemExit):  # whatever importing the user's modules raises
        return None
