"""A document's blocks as JSON."""

from typing import Any

import msgspec
from msgspec.structs import replace
from PIL.Image import Image

from mmserve.documents.model import Block, Cell, Reading

JSON_VERSION = 1
INTERNAL_FIELDS = ("continues_previous", "parts")


def block_dict(block: Block) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(
        replace(block, confidences=[], cells=[], pages=[], joined=None, picture=b"")
    )
    for name in INTERNAL_FIELDS:
        fields.pop(name, None)
    optional = {
        "cells": list(map(cell_dict, block.cells)),
        "unsure": msgspec.to_builtins(block.unsure),
        "joined": block.joined and block_dict(block.joined),
        "pages": block.pages,
    }
    return fields | {name: value for name, value in optional.items() if value}


def cell_dict(cell: Cell) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(cell)
    del fields["confidences"]
    return fields | {"unsure": msgspec.to_builtins(cell.unsure)} if cell.unsure else fields


def verdict_dict(reading: Reading) -> dict[str, Any]:
    return {
        "status": reading.status,
        "findings": msgspec.to_builtins(reading.findings),
        "problems": reading.problems,
        "repairs": reading.repairs,
    }


def page_dict(number: int, reading: Reading) -> dict[str, Any]:
    return {
        "page": number,
        **verdict_dict(reading),
        "rotation": reading.rotation,
        "blocks": [{"page": number, **block_dict(block), "reader": block.reader} for block in reading.blocks],
    }


class JsonWriter:
    needs_images = False

    def __init__(self, source: str) -> None:
        self._head = f'{{"version":{JSON_VERSION},"source":{msgspec.json.encode(source).decode()},"pages":['
        # Each part of a table lists all its pages, which may be thousands, so that list is encoded once.
        self._pages: list[int] = []
        self._encoded_pages = msgspec.Raw()

    def page(self, number: int, reading: Reading, image: Image | None) -> str:
        page = page_dict(number, reading)
        for block in page["blocks"]:
            if block["type"] == "table" and "pages" in block:
                if block["pages"] is not self._pages:
                    self._pages = block["pages"]
                    self._encoded_pages = msgspec.Raw(msgspec.json.encode(self._pages))
                block["pages"] = self._encoded_pages
        text = f"{self._head or ','}\n{msgspec.json.encode(page).decode()}"
        self._head = ""
        return text

    def finish(self) -> str:
        return self._head + "\n]}\n"
