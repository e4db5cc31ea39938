"""The sim engine: a model with no weights, with the latencies and failures that it is told to have."""
