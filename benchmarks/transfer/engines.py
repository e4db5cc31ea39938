"""What the benchmarks inside vLLM and inside SGLang share."""

from collections.abc import Mapping, Sequence

# Llama 3 8B's KV, in bfloat16.
SHAPE = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
TOKEN_BYTES = 32 * 8 * 128 * 2 * 2
UCX = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}
SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}


def print_table(title: str, columns: Sequence[str], times: Mapping[str, Sequence[float]], peer: str) -> None:
    """Print each contender's times, and then the least of the others' over that of "pdmesh"."""
    rows = [[title, *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(f"{figure:.1f}" for figure in figures)] for name, figures in times.items()]
    others = [figures for name, figures in times.items() if not name.startswith("pdmesh")]
    if others and "pdmesh" in times:
        leads = [min(theirs) / ours for ours, *theirs in zip(times["pdmesh"], *others, strict=True)]
        rows.append([f"{peer} ÷ pdmesh", *(f"{lead:.2f}" for lead in leads)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), end="\n\n")
