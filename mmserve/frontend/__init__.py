"""The event loop's side of a request: messages, admission, the prompt and detokenising."""
