"""guidellm's load against `pdmesh up`."""

import json

import pytest

from tests.interop.programs import KEY, program, run
from tests.models import tiny_model

pytestmark = pytest.mark.interop


def test_a_run_ends_with_no_errors(up, tmp_path):
    flags = {
        "backend": f"kind=openai_http,target={up},api_key={KEY}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=24",
        "tokenizer": f"kind=huggingface_auto,model={tiny_model(tmp_path / 'tiny')}",
        "data": "kind=synthetic_text,prompt_tokens=64,output_tokens=16",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    status, said = run(
        program("guidellm"), "run", *arguments, "--disable-progress", cwd=tmp_path, HF_HOME=str(tmp_path)
    )
    assert status == 0, said
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (24, [], [])
    assert {request["output_tokens"] for request in requests["successful"]} == {16}
