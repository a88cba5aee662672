"""A document as the JSON of a `DoclingDocument`.

The format keeps each kind of item in a list of its own, so only one kind can be written as it comes.
That is the pictures, which are most of the bytes. The text is held until the end.
"""

import json
from itertools import pairwise
from pathlib import PurePath

from docling_core.types.doc import (
    BaseMeta,
    CodeLanguageLabel,
    ContentLayer,
    DescriptionMetaField,
    DocItem,
    DocItemLabel,
    DoclingDocument,
    FloatingItem,
    ImageRef,
    InlineGroup,
    ListGroup,
    ListItem,
    NodeItem,
    PictureClassificationMetaField,
    PictureClassificationPrediction,
    PictureItem,
    PictureMeta,
    ProvenanceItem,
    RichTableCell,
    Size,
    TableCell,
    TableData,
    TableItem,
    TextItem,
)
from PIL.Image import Image

from mmserve.documents.boxes import WHOLE_PAGE
from mmserve.documents.model import (
    MARGIN_TYPES,
    MAX_LIST_DEPTH,
    Block,
    Cell,
    Part,
    Reading,
    is_sparse,
    num_columns,
    num_rows,
)
from mmserve.documents.render.docling_text import Stretch, appearance, bounding_box, cell_fields, stretches
from mmserve.documents.render.figures import crop_figure
from mmserve.documents.render.markdown import problem_notice
from mmserve.documents.spans import excerpt, parts_between, without_plain_bold
from mmserve.documents.structure.captions import owner_of
from mmserve.documents.text import BULLET, NUMBERED

LABELS = {
    "caption": DocItemLabel.CAPTION,
    "footnote": DocItemLabel.FOOTNOTE,
    "formula": DocItemLabel.FORMULA,
    "header": DocItemLabel.PAGE_HEADER,
    "footer": DocItemLabel.PAGE_FOOTER,
}
LANGUAGES = {language.value.lower(): language for language in CodeLanguageLabel}
UNDRAWN_SIZE = Size(width=1000, height=1000)
UNIT_SIZE = Size(width=1, height=1)
DPI = 72  # one pixel is one unit of the page's size


def picture_meta(block: Block) -> PictureMeta:
    classes = [PictureClassificationPrediction(class_name=block.label)]
    return PictureMeta(
        description=DescriptionMetaField(text=block.text) if block.text else None,
        classification=PictureClassificationMetaField(predictions=classes) if block.label else None,
    )


class DoclingWriter:
    needs_images = True

    def __init__(self, source: str) -> None:
        self._document = DoclingDocument(name=PurePath(source).stem or "document")
        self._head = '{"pictures":['
        self._lists: list[ListGroup] = []
        self._last_items: list[ListItem] = []  # of each open list
        # Boxes, as fractions, on pages whose size is yet to come.
        self._unscaled: dict[int, list[ProvenanceItem | TableCell]] = {}

    def page(self, number: int, reading: Reading, image: Image | None) -> str:
        document = self._document
        num_written = len(document.pictures)
        blocks = [
            block.joined or block
            for block in reading.blocks
            if not block.continuation and (block.text.strip() or block.type == "figure")
        ]
        items = [self._add(block, block.parts or [Part(number, block.box, 0)], image) for block in blocks]
        if not reading.is_complete:
            self._add_notice(number, reading)
        self._attach_captions(blocks, items)
        size = Size(width=image.width, height=image.height) if image else UNDRAWN_SIZE
        document.add_page(number, size)
        for place in self._unscaled.pop(number, []):
            place.bbox = place.bbox and place.bbox.scale_to_size(old_size=UNIT_SIZE, new_size=size)
        return "".join(map(self._write_picture, document.pictures[num_written:]))

    def finish(self) -> str:
        rest = self._document.export_to_dict()
        del rest["pictures"]
        return f"{self._head}\n],{json.dumps(rest, ensure_ascii=False).removeprefix('{')}\n"

    def _write_picture(self, picture: PictureItem) -> str:
        text = f"{self._head or ','}\n{picture.model_dump_json(by_alias=True, exclude_none=True)}"
        self._head = ""
        picture.image = None
        return text

    def _add(self, block: Block, parts: list[Part], image: Image | None) -> NodeItem:
        if block.type == "list_item":
            return self._add_list_item(block, parts)
        if block.type not in MARGIN_TYPES:
            self._lists = []
        block = without_plain_bold(block) if block.type == "heading" else block
        spans = stretches(block, block.may_hold_latex)
        if block.type in ("text", "footnote") and len(spans) > 1:
            return self._add_group(block, spans, parts, label=LABELS.get(block.type, DocItemLabel.TEXT))
        item = self._add_item(block, parts, image)
        if isinstance(item, TextItem) and len(spans) == 1:
            for name, value in appearance(spans[0][2]).items():
                setattr(item, name, value)
        self._place(item, parts, 0, len(block.text))
        return item

    def _add_item(self, block: Block, parts: list[Part], image: Image | None) -> DocItem:
        """Chunkers take a heading's or a caption's text from its item, so that is never split by its styles."""
        document = self._document
        match block.type:
            case "header" | "footer":
                return document.add_text(LABELS[block.type], block.text, content_layer=ContentLayer.FURNITURE)
            case "heading" if block.level <= 1:
                return document.add_title(block.text)
            case "heading":
                return document.add_heading(block.text, level=min(block.level, 6) - 1)
            case "table" if not is_sparse(block.cells):
                return self._add_table(block, parts)
            case "code":
                return document.add_code(block.text, code_language=LANGUAGES.get(block.language.lower()))
            case "figure":
                figure = crop_figure(image, block)
                picture = document.add_picture(image=ImageRef.from_pil(figure, DPI) if figure else None)
                picture.meta = picture_meta(block) if block.text or block.label else None
                return picture
        return document.add_text(LABELS.get(block.type, DocItemLabel.TEXT), block.text)

    def _add_group(
        self,
        holder: Block | Cell,
        spans: list[Stretch],
        parts: list[Part],
        *,
        parent: NodeItem | None = None,
        label: DocItemLabel = DocItemLabel.TEXT,
    ) -> InlineGroup:
        group = self._document.add_inline_group(parent=parent)
        for start, end, marks in spans:
            item = self._document.add_text(label, holder.text[start:end], parent=group, **appearance(marks))
            self._place(item, parts_between(parts, start, end), start, end)
        return group

    def _add_table(self, block: Block, parts: list[Part]) -> TableItem:
        table = self._document.add_table(
            TableData(num_rows=num_rows(block.cells), num_cols=num_columns(block.cells))
        )
        has_header = any(cell.header == "column" for cell in block.cells)
        for cell in block.cells:
            fields = cell_fields(cell, has_header=has_header)
            [part] = parts_between(parts, cell.row, cell.row)
            shown = without_plain_bold(cell) if fields["column_header"] or cell.header else cell
            spans = stretches(shown, block.may_hold_latex)
            if any(marks for *_, marks in spans):
                group = self._add_group(
                    shown, spans, [Part(part.page, cell.box or part.box, 0)], parent=table
                )
                table.data.table_cells.append(RichTableCell(ref=group.get_ref(), **fields))
            else:
                table.data.table_cells.append(TableCell(**fields))
            self._unscaled.setdefault(part.page, []).append(table.data.table_cells[-1])
        return table

    def _add_list_item(self, block: Block, parts: list[Part]) -> ListItem:
        depth = min(block.depth, len(self._lists), MAX_LIST_DEPTH)
        numbered = NUMBERED.match(block.text)
        lead = numbered or BULLET.match(block.text)
        skipped = lead.end() if lead else 0
        del self._lists[depth + 1 :]
        if depth == len(self._lists) or self._last_items[depth].enumerated != bool(numbered):
            parent = self._last_items[depth - 1] if depth else None
            self._lists[depth:] = [self._document.add_list_group(name="list", parent=parent)]
        body = excerpt(block, skipped)
        parts = [Part(part.page, part.box, part.offset - skipped) for part in parts]
        spans = stretches(body, block.may_hold_latex)
        item = self._document.add_list_item(
            "" if len(spans) > 1 else body.text,
            enumerated=bool(numbered),
            marker=numbered[0].strip() if numbered else None,
            orig=block.text,
            parent=self._lists[depth],
            **appearance(spans[0][2] if len(spans) == 1 else set()),
        )
        if len(spans) > 1:
            self._add_group(body, spans, parts, parent=item)
        self._place(item, parts, 0, len(body.text))
        self._last_items[depth:] = [item]
        return item

    def _add_notice(self, number: int, reading: Reading) -> None:
        """In the body, since that is all that loaders and chunkers pass on."""
        self._lists = []
        text = f"[{problem_notice(number, '; '.join(reading.problems))}]"
        item = self._document.add_text(DocItemLabel.TEXT, text)
        item.meta = BaseMeta()
        item.meta.set_custom_field("mmserve", "status", str(reading.status))
        self._place(item, [Part(number, None, 0)], 0, len(text))

    def _place(self, item: DocItem, parts: list[Part], start: int, end: int) -> None:
        """The item holds the characters between `start` and `end` of the parts' text.

        Loaders take an item's page from its box, so a block without one gets the whole page.
        """
        length = min(end - start, len(item.text)) if isinstance(item, TextItem) else 0
        offsets = [min(max(part.offset - start, 0), length) for part in parts]
        for part, span in zip(parts, pairwise([*offsets, length]), strict=True):
            bbox = bounding_box(part.box or WHOLE_PAGE)
            item.prov.append(ProvenanceItem(page_no=part.page, bbox=bbox, charspan=span))
            self._unscaled.setdefault(part.page, []).append(item.prov[-1])

    def _attach_captions(self, blocks: list[Block], items: list[NodeItem]) -> None:
        for index, block in enumerate(blocks):
            owner = owner_of(blocks, index) if block.type == "caption" else None
            if owner is not None and isinstance(item := items[owner], FloatingItem):
                item.captions.append(items[index].get_ref())
