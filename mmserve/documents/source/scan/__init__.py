"""What the pixels of a scan say before any model reads them: its marks, its lines and its tilt."""
