"""Inputs arrive as JSON, or as uploaded pictures. Both become the same values."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request

from perdure.errors import PerdureError
from perdure.service.limits import MAX_INPUTS
from perdure.service.schemas import (
    Input,
    Inputs,
    LearnRequest,
    PredictRequest,
    Summary,
    UndoRequest,
)

WithInputs = TypeVar("WithInputs", Inputs, PredictRequest, LearnRequest, UndoRequest)
_UPLOAD = "multipart/form-data"
_LISTS = {
    "inputs": "It must be a text, a record of plain values, or a list of numbers",
    "labels": "It must be a text or a number, or a list of them",
}


def described(schema: type[WithInputs]) -> dict[str, Any]:
    """Both forms of a body, for the OpenAPI description."""
    as_json = schema.model_json_schema()
    pictures = {"type": "array", "items": {"type": "string", "format": "binary"}}
    lists = {"inputs": pictures, "labels": {"type": "array", "items": {"type": "string"}}}
    parts = {name: lists.get(name, part) for name, part in as_json["properties"].items()}
    forms = {"application/json": as_json, _UPLOAD: as_json | {"properties": parts}}
    content = {kind: {"schema": form} for kind, form in forms.items()}
    return {"requestBody": {"required": True, "content": content}}


async def read(request: Request, schema: type[WithInputs]) -> tuple[WithInputs, list[Input]]:
    """The body, and its inputs with the bytes of any uploads."""
    try:
        if not request.headers.get("content-type", "").lower().startswith(_UPLOAD):
            body = schema.model_validate_json(await request.body())
            return body, list(body.inputs)
        async with request.form(max_files=MAX_INPUTS, max_fields=3 * MAX_INPUTS) as form:
            repeated = (*_LISTS, "classes")
            fields = {key: form.getlist(key) if key in repeated else form[key] for key in form}
            inputs: list[Input] = [
                await part.read() if isinstance(part, UploadFile) else part
                for part in form.getlist("inputs")
            ]
        stand_ins = {"inputs": [""] * len(inputs)}
        return schema.model_validate(fields | stand_ins, strict=False), inputs
    except ValidationError as error:
        raise PerdureError(causes(error.errors())) from None


def causes(errors: Iterable[Mapping[str, Any]]) -> str:
    """A sentence for each of the first few places at which a body breaks its schema."""
    said: dict[str, str] = {}
    for error in errors:
        place = [part for part in error["loc"] if part not in ("body", "query", "header")]
        message = error["msg"]
        if place[2:] and place[0] in _LISTS:  # There is an error for each type that it may have.
            place, message = [f"{place[0]}[{place[1]}]"], _LISTS[place[0]]
        said.setdefault(".".join(map(str, place)) or "The body", message)
    return " ".join(f"{place}: {message}." for place, message in list(said.items())[:5])


def with_pictures(inputs: list[Input], takes: Summary) -> list[Input]:
    """`inputs` with the bytes of each picture that was written as text."""
    columns = {column.name for column in takes.columns if column.kind == "picture"}

    def decoded(value: Any, position: int, is_picture: bool) -> Any:
        if isinstance(value, dict):
            return {key: decoded(cell, position, key in columns) for key, cell in value.items()}
        if not isinstance(value, str) or not value:
            return value
        is_address = value.startswith("data:image/")
        if not (is_picture or (is_address and takes.kind is None)):
            return value
        try:
            written = value.partition(",")[2] if is_address else value
            return base64.b64decode("".join(written.split()), validate=True)
        except ValueError:
            raise PerdureError(
                f"Item {position} is not a picture. Upload its bytes, or write them in base64. "
                "The service opens no file or address that a request names."
            ) from None

    return [decoded(one, at, takes.kind == "pictures") for at, one in enumerate(inputs)]
