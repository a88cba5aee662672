"""What document models expect to be asked."""

DOCTAGS_PROMPT = "Convert this page to docling."
