"""The values that a JSON Schema asks for, chosen among the words of a document."""
