"""Takes an old OCR layer off a page, and leaves all that is drawn where it is."""

import zlib

import pikepdf
from pikepdf import Array, ContentStreamInstruction, Dictionary, Name, Object, Pdf, Stream, String

INVISIBLE = 3  # a mode of rendering text
SHOWING = ("Tj", "TJ", "'", '"')
PLACING = (
    "Td",
    "TD",
    "Tm",
    "T*",
    "'",
    '"',
    "ET",
)  # after these, what was shown before has no effect on the pen
MAX_FORM_DEPTH = 8


def deflated(pdf: Pdf, data: bytes) -> Stream:
    return Stream(pdf, zlib.compress(data), Filter=Name.FlateDecode)


def own_resources(holder: Object, kind: str) -> Object:
    """Its dictionary of one kind of resource, copied first because other pages may share it."""
    holder.Resources = Dictionary(dict(holder.get("/Resources", Dictionary()).items()))
    holder.Resources[kind] = own = Dictionary(dict(holder.Resources.get(kind, Dictionary()).items()))
    return own


def without_unseen(pdf: Pdf, holder: Object, mode: object = 0, depth: int = 0) -> Stream | None:
    """New content for a page or a form, or None if it has no invisible text. Its forms are replaced by copies."""
    instructions = pikepdf.parse_content_stream(holder)
    modes = []
    unseen: list[int] = []
    pending: list[int] = []
    has_new_form = False
    for index, instruction in enumerate(instructions):
        operator = str(instruction.operator)
        if operator in PLACING:
            unseen += pending
            pending = []
        if operator == "q":
            modes.append(mode)
        elif operator == "Q" and modes:
            mode = modes.pop()
        elif not instruction.operands:
            continue
        elif operator == "Tr":
            mode = instruction.operands[0]
        elif operator in SHOWING:
            pending = [*pending, index] if mode == INVISIBLE else []
        elif operator == "Do" and depth < MAX_FORM_DEPTH:
            has_new_form |= clear_form(pdf, holder, str(instruction.operands[0]), mode, depth)
    for index in unseen + pending:
        old = instructions[index]
        nothing = Array() if str(old.operator) == "TJ" else String("")
        instructions[index] = ContentStreamInstruction([*list(old.operands)[:-1], nothing], old.operator)
    if not (unseen or pending or has_new_form):
        return None
    return deflated(pdf, pikepdf.unparse_content_stream(instructions))


def clear_form(pdf: Pdf, holder: Object, name: str, mode: object, depth: int) -> bool:
    form = holder.get("/Resources", Dictionary()).get("/XObject", Dictionary()).get(name)
    if not (isinstance(form, Stream) and form.get("/Subtype") == Name.Form):
        return False
    entries = {key: value for key, value in form.items() if key not in ("/Length", "/Filter", "/DecodeParms")}
    copy = Stream(pdf, form.read_bytes(), Dictionary(entries))
    if (content := without_unseen(pdf, copy, mode, depth + 1)) is None:
        return False
    copy.write(content.read_raw_bytes(), filter=Name.FlateDecode)
    own_resources(holder, "/XObject")[name] = copy
    return True
