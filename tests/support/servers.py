"""A real `offload serve`, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "a-key"


class Server:
    def __init__(self, process):
        self.process = process
        ready = json.loads(process.stdout.readline())
        self.model, self.url = ready["model"], ready["url"].removesuffix("/v1")
        own = httpx.Client(trust_env=False)
        self.client = openai.OpenAI(
            base_url=ready["url"], api_key=KEY, max_retries=0, http_client=own
        )
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def chat(self, text="Hi", **options):
        options = {"messages": [{"role": "user", "content": text}], "temperature": 0} | options
        return self.client.chat.completions.create(model=self.model, **options)

    def complete(self, prompt="Hi", **options):
        options = {"temperature": 0, "max_tokens": 8} | options
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for each in families for sample in each.samples)
        return sum(
            e.value for e in samples if e.name == name and labels.items() <= e.labels.items()
        )

    def wait_for(self, name, value):
        deadline = time.monotonic() + 20
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}"
            time.sleep(0.02)


def peak_bytes(server):
    with open(f"/proc/{server.process.pid}/status") as lines:
        return next(int(each.split()[1]) * 1024 for each in lines if each.startswith("VmHWM"))


@contextmanager
def serving(model, *flags, before="", stderr=None):
    """`before` is Python that runs first in its process."""
    code = f"{before}\nfrom offload.cli.main import main\nmain()"
    command = [sys.executable, "-c", code, "serve", model, "--port", 0, "--json", *flags]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OFFLOAD_API_KEY": KEY}
    streams = {"stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen([*map(str, command)], env=env, **streams) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
