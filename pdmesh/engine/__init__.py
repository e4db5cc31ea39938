"""The inference engine: a scheduler, and the model runners that it feeds from a thread of their own."""
