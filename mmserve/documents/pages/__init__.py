"""Files to page images and text layers."""
