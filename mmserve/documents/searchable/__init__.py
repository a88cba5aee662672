"""The input as a PDF that can be searched: its own pages, with our reading as invisible text."""
