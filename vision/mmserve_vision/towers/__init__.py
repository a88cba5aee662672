"""One file for each model family: its resize rule, token layout, tower and projector."""
