"""Files to pages, pages to model output, model output to Markdown."""
