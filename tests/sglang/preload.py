"""What every process of an SGLang server imports. The tests' servers are forked from one that has."""

import gc

import sglang.launch_server
import sglang.srt.entrypoints.http_server
import sglang.srt.layers.attention.torch_native_backend
import sglang.srt.models.registry  # noqa: F401

gc.freeze()  # a collection would write to every page that the forks share
