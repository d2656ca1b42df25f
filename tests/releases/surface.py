"""The public surface of the Quintain that is imported, as JSON: names, arguments, results and flags."""

import dataclasses
import inspect
import typing

import pyarrow as pa
import typer.main

import quintain as qt
from quintain.cli.main import app


def _arguments(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return {
        each.name: {
            "kind": each.kind.name,
            "position": None if each.kind >= each.KEYWORD_ONLY else position,
            "default": "required" if each.default is each.empty else repr(each.default),
        }
        for position, each in enumerate(parameters)
    }


def _result_fields(function):
    result = typing.get_type_hints(function).get("return")
    return [field.name for field in dataclasses.fields(result)] if dataclasses.is_dataclass(result) else []


def _flags(command):
    return {
        name: {"kind": each.param_type_name, "position": position, "default": default, "multiple": each.multiple}
        for place, each in enumerate(command.params)
        for position in [place if each.param_type_name == "argument" else None]
        for default in ["required" if each.required else repr(each.default)]
        for name in (*each.opts, *each.secondary_opts)
    }


def surface():
    named = {name: getattr(qt, name) for name in qt.__all__}
    functions = {name: each for name, each in named.items() if inspect.isfunction(each)}
    methods = {"Stream.state_dict": qt.Stream.state_dict, "Stream.load_state_dict": qt.Stream.load_state_dict}
    methods["udf.bind"] = qt.udf(pa.int8(), name="any")(lambda text: 0).bind
    calls = {**functions, **methods, "Stream": qt.Stream.__init__, "Source": qt.Source}
    commands = typer.main.get_command(app).commands
    return {
        "names": [*named, *(f"Stream.{name}" for name in vars(qt.Stream) if not name.startswith("_"))],
        "results": {name: fields for name, each in functions.items() if (fields := _result_fields(each))},
        "arguments": {
            **{name: _arguments(each) for name, each in calls.items()},
            **{f"quintain {name}": _flags(each) for name, each in commands.items()},
        },
    }
