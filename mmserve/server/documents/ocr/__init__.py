"""Mistral's OCR API. Its pages count from 0, and its boxes are in pixels."""
