"""OpenAI's API over the built-in engine: its routes, requests and replies."""
