"""The torch engine: a stock Hugging Face model, run on the paged pool."""
