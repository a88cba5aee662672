"""A font that can stand for any character, because its one glyph draws nothing."""

import struct

NAME = "MmserveInvisible"
EM = 1000
WIDTH, ASCENT, DESCENT = 500, 800, -200
SPACE_WIDTH = 200
BOX = 0, DESCENT, WIDTH, ASCENT
MAX_MAPPED_AT_ONCE = 100  # in a section of a CMap


def checksum(data: bytes) -> int:
    return int(sum(struct.unpack(f">{len(data) // 4}I", data))) % 2**32


def true_type() -> bytes:
    """The tables that PDF asks of a CID font. Glyph 0 is empty, and glyph 1 is for all but the space."""
    # A contour of two points has no area, but it gives viewers a box to select.
    glyph = struct.pack(">5h2H2B4h", 1, *BOX, 1, 0, 1, 1, 0, WIDTH, DESCENT, ASCENT - DESCENT)
    tables = {
        b"glyf": glyph,
        b"head": struct.pack(">4I2H16x4h2H3h", 1 << 16, 1 << 16, 0, 0x5F0F3CF5, 3, EM, *BOX, 0, 8, 2, 0, 0),
        b"hhea": struct.pack(">I3hH6h10xH", 1 << 16, ASCENT, DESCENT, 0, WIDTH, 0, 0, WIDTH, 1, 0, 0, 2),
        b"hmtx": struct.pack(">4H", WIDTH, 0, WIDTH, 0),
        b"loca": struct.pack(">3H", 0, 0, len(glyph) // 2),
        b"maxp": struct.pack(">I6H16x", 1 << 16, 2, 2, 1, 0, 0, 1),
    }
    directory = struct.pack(">I4H", 1 << 16, len(tables), 64, 2, 16 * len(tables) - 64)
    start = len(directory) + 16 * len(tables)
    body = b""
    for tag, table in tables.items():
        padded = table + bytes(-len(table) % 4)
        directory += struct.pack(">4s3I", tag, checksum(padded), start + len(body), len(table))
        body += padded
    font = bytearray(directory + body)
    struct.pack_into(">I", font, start + len(glyph) + 8, (0xB1B0AFBA - checksum(bytes(font))) % 2**32)
    return bytes(font)


def unicode_map(characters: str) -> bytes:
    """A CMap from the codes 1, 2 and so on to these characters."""
    pairs = [
        f"<{code:04X}> <{char.encode('utf-16-be', 'replace').hex()}>"
        for code, char in enumerate(characters, 1)
    ]
    sections = (pairs[at : at + MAX_MAPPED_AT_ONCE] for at in range(0, len(pairs), MAX_MAPPED_AT_ONCE))
    lines = [
        "/CIDInit /ProcSet findresource begin 12 dict begin begincmap",
        "/CIDSystemInfo << /Registry (Adobe) /Ordering (UCS) /Supplement 0 >> def",
        "/CMapName /Adobe-Identity-UCS def /CMapType 2 def",
        "1 begincodespacerange\n<0000> <FFFF>\nendcodespacerange",
        *("\n".join([f"{len(section)} beginbfchar", *section, "endbfchar"]) for section in sections),
        "endcmap CMapName currentdict /CMap defineresource pop end end",
    ]
    return "\n".join(lines).encode()
