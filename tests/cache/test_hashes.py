import hashlib
import os
import struct
import subprocess
import sys
from dataclasses import replace

from pdmesh.cache.hashes import block_hashes, root_hash
from pdmesh.layout import KVLayout

LAYOUT = KVLayout(layers=2, kv_heads=4, head_dim=8, tp_size=2)


def test_the_encoding_is_the_one_that_tiers_already_hold():
    root = hashlib.sha256(b'["pdmesh",1,"m",2,4,8,16,"bfloat16","kv",1024,2,0,"\\u00e9"]').digest()
    first = hashlib.sha256(root + struct.pack("<2q", 1, 2)).digest()
    second = hashlib.sha256(first + struct.pack("<2q", 3, 2**31 - 1)).digest()
    assert root_hash("m", LAYOUT, "é") == root
    assert block_hashes(root, [1, 2, 3, 2**31 - 1, 5], 2) == [first, second]
    assert block_hashes(first, [3, 2**31 - 1], 2) == [second]
    assert block_hashes(root, [1], 2) == []


def test_every_part_of_the_identity_changes_the_root():
    changes = [
        {"layers": 3},
        {"kv_heads": 2},
        {"head_dim": 4},
        {"kv_heads": 8, "head_dim": 4},
        {"block_size": 8},
        {"dtype": "float16"},
        {"tp_size": 4},
        {"tp_rank": 1},
        {"page_format": "mla"},
        {"page_format": "mla", "page_bytes": 64},
    ]
    roots = [root_hash("m", replace(LAYOUT, **change)) for change in changes]
    roots += [root_hash("m", LAYOUT, salt) for salt in (None, "", "null", "a", "A", "\ud800", "ab")]
    roots += [root_hash("ma", LAYOUT), root_hash("ma", LAYOUT, "b")]
    assert len(set(roots)) == len(roots)


def test_another_process_gets_the_same_hashes_and_needs_no_tensors():
    code = (
        "import sys, pdmesh.cache.allocator; from pdmesh.cache.hashes import *;"
        f"print(block_hashes(root_hash('m', {LAYOUT!r}, 's'), range(32), 16), 'torch' in sys.modules)"
    )
    expected = f"{block_hashes(root_hash('m', LAYOUT, 's'), range(32), 16)} False\n"
    for seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == expected
