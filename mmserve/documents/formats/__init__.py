"""Files that state their own text and structure, as blocks. Their pages have no image, and no boxes."""
