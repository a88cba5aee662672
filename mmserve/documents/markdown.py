"""A page's model output as Markdown."""

from docling_core.types.doc import DoclingDocument, DocTagsDocument
from PIL.Image import Image


def page_markdown(output: str, image: Image) -> str:
    """Output that is not DocTags is kept as it is."""
    if "<doctag>" not in output and "<loc_" not in output:
        return output.strip()
    tags = DocTagsDocument.from_doctags_and_image_pairs([output], [image])
    return DoclingDocument.load_from_doctags(tags).export_to_markdown()
