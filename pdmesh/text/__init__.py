"""Text handling: tokenizers, chat templates, detokenizing and stop strings."""
