import http.server
import json
import os
import pydoc_data.topics
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from harness import SCRIPT
from reference import padded

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("flags", "offline", "words"),
    [
        ("--model org/gated", "0", "it is gated"),
        ("--model org/absent", "0", "Check the spelling"),
        ("--model tiny --dataset org/absent", "0", "Check the spelling"),
        ("--model meta-llama/Llama-3.2-1B --load-weights", "1", "the hub cannot be reached"),
    ],
)
def test_what_the_hub_refuses_gets_one_line(flags, offline, words, hub, tmp_path):
    settings = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline, "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, SCRIPT, "--device", "cpu", *flags.split()]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert words in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.hub
def test_a_pretrained_model_starts_at_transformers_loss_on_real_text_and_learns(tmp_path, bench):
    paragraphs = [" ".join(text.split()) for text in pydoc_data.topics.topics["execmodel"].split("\n\n")]
    lines = [text for text in paragraphs if len(text) > 200][:4]
    (tmp_path / "text.txt").write_text("\n".join(lines), encoding="utf-8")
    job = f"--model {SMOL} --load-weights --dataset {tmp_path}/text.txt --mbs 2 --seq-length 48 --lr 1e-3 --max-steps 5"
    result = bench(job)
    assert result["exit"] == 0, json.dumps(result["error"])
    rows = transformers.AutoTokenizer.from_pretrained(SMOL)(lines[:2], truncation=True, max_length=48)["input_ids"]
    with torch.no_grad():
        wanted = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(**padded(rows)).loss
    losses = [step["loss"] for step in result["steps"]]
    assert losses[0] == pytest.approx(wanted.item(), 1e-5)
    assert losses[4] < losses[2] < losses[0] < 6
