"""Drives Toolyard through the official Python SDK. Started by run.sh; client.ts takes the same steps.

In examples.json, $DIR stands for a fresh folder and $JOB for the job that was started last. An example with "error"
must fail with that code, and any other must succeed. Each tool has one that succeeds, or one that says what it "needs".
"""

import asyncio
import json
import os
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from jsonschema import Draft202012Validator
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult, TextContent

Json = dict[str, Any]

MODULE = """\
def mean(values):
    return sum(values) / (len(values) + 1)
"""
TEST = """\
import unittest

from stats import mean


class MeanTest(unittest.TestCase):
    def test_mean(self):
        self.assertEqual(mean([2, 4, 6]), 4)
"""
# -B: cached bytecode can hide an edit made within the same second.
RUN_TESTS = "python3 -B -m unittest"
COMMIT = "git -c user.name=Test -c user.email=test@example.com -c commit.gpgsign=false commit -q"


@asynccontextmanager
async def connect() -> AsyncIterator[Client]:
    if binary := os.environ.get("TOOLYARD_STDIO"):
        async with Client(StdioServerParameters(command=binary, args=["stdio"], env=dict(os.environ))) as client:
            yield client
        return
    token = os.environ.get("TOOLYARD_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(os.environ["TOOLYARD_URL"], http_client=http)) as client,
    ):
        yield client


def envelope(result: CallToolResult, error: str | None = None) -> Json:
    """The structured result, which must be a success, or else a failure with the code `error`."""
    content = result.structured_content
    assert isinstance(content, dict), result
    assert isinstance(result.content[0], TextContent) and result.content[0].text, result
    # The delegation tools give a failure as an ordinary result with "error", as agentbox does.
    assert (result.is_error or "error" in content) == (error is not None), content
    assert content["ok"] == (error is None), content
    assert error is None or content["data"]["code"] == error, content
    return content


async def task(client: Client, folder: str) -> None:
    async def call(tool: str, error: str | None = None, /, **arguments: object) -> Json:
        return envelope(await client.call_tool(tool, arguments), error)

    async def shell(command: str, error: str | None = None) -> Json:
        return await call("devbox_exec", error, command=command, working_dir=folder, timeout_seconds=20)

    # As a real client does; the SDK then checks each result against its tool's schema.
    await client.list_tools()
    module = f"{folder}/stats.py"
    await call("devbox_write_file", path=module, content=MODULE)
    await call("devbox_write_file", path=f"{folder}/test_stats.py", content=TEST)
    await call("devbox_write_file", path=f"{folder}/.gitignore", content="/build\n")
    await shell(f"git init -q && git add . && {COMMIT} -m 'Add mean'")
    print(f"ok created a repository in {folder}")

    found = await call("devbox_search_files", pattern=r"def mean\(", path=folder)
    assert found["stdout"] == f"{module}:1:def mean(values):\n", found
    print("ok found the function")

    read = await call("devbox_read_file", path=module)
    assert read["stdout"] == MODULE, read
    print("ok read it")

    failed = await shell(RUN_TESTS, "EXIT_NONZERO")
    assert failed["exitCode"] == 1 and "3.0 != 4" in failed["stderr"], failed
    print("ok saw the test fail")

    edit = {"old_text": "(len(values) + 1)", "new_text": "len(values)"}
    edited = await call("devbox_edit_file", path=module, edits=[edit])
    diff = "-    return sum(values) / (len(values) + 1)\n+    return sum(values) / len(values)\n"
    assert edited["stdout"].endswith(diff), edited
    print("ok fixed the bug")

    passed = await shell(RUN_TESTS)
    assert passed["exitCode"] == 0 and "Ran 1 test" in passed["stderr"], passed
    print("ok saw the test pass")

    build = "mkdir build && echo packing && sleep 2 && python3 -B -m zipfile -c build/stats.zip stats.py && echo built"
    job = (await call("devbox_exec_start", command=build, working_dir=folder))["data"]["id"]
    status = (await call("devbox_job_status", job_id=job, wait_seconds=40))["data"]
    assert (status["status"], status["exitCode"]) == ("succeeded", 0), status
    logs = await call("devbox_job_logs", job_id=job)
    assert logs["data"]["stdout"] == "packing\nbuilt\n", logs
    print(f"ok built it as {job}")

    reported: list[float] = []

    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        reported.append(progress)

    envelope(await client.call_tool("devbox_exec", {"command": "sleep 1.5"}, progress_callback=on_progress))
    assert reported and reported == sorted(set(reported)), reported
    print(f"ok received {len(reported)} progress notifications")

    # No timeout_seconds, so that only the cancellation can end the shell and its child in time.
    hang = "sleep 120 & echo $$ $! > build/pids; wait"
    running = asyncio.create_task(call("devbox_exec", command=hang, working_dir=folder))
    started = await call("devbox_wait_for_file", path=f"{folder}/build/pids", min_bytes=1, timeout_seconds=20)
    assert started["data"]["conditionMet"], started
    await shell("for pid in $(cat build/pids); do kill -0 $pid || exit; done")
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled(), running
    await shell("for pid in $(cat build/pids); do while kill -0 $pid 2>/dev/null; do sleep 0.05; done; done")
    print("ok cancelled a command, and its processes ended")

    await shell(f"{COMMIT} -am 'Fix mean'")
    log = await shell("git log --format=%s")
    assert log["stdout"] == "Fix mean\nAdd mean\n", log
    changes = await shell("git status --porcelain")
    assert not changes.get("stdout"), changes
    print("ok committed the fix")


async def schemas(client: Client, folder: str) -> None:
    listed = (await client.list_tools()).tools
    names = envelope(await client.call_tool("devbox_capabilities", {}))["data"]["tools"]
    tools = {tool.name: tool for tool in listed}
    assert sorted(tool.name for tool in listed) == sorted(names), f"The lists differ in {set(names) ^ set(tools)}"
    print(f"ok listed all {len(tools)} tools")

    examples = json.loads(Path(__file__).with_name("examples.json").read_text())
    unmatched = set(tools) ^ {example["tool"] for example in examples if "error" not in example or "needs" in example}
    assert not unmatched, f"Tools without an example, or examples without a tool: {unmatched}"
    assert any("error" in example for example in examples), "No example is an error"

    def validate(value: Json, schema: Json | None) -> None:
        assert schema is not None, "The tool has no outputSchema"
        Draft202012Validator.check_schema(schema)
        Draft202012Validator(schema).validate(value)

    job = ""
    for example in examples:
        tool = tools[example["tool"]]
        arguments = json.loads(json.dumps(example["arguments"]).replace("$DIR", folder).replace("$JOB", job))
        validate(arguments, tool.input_schema)
        result = envelope(await client.call_tool(tool.name, arguments), example.get("error"))
        validate(result, tool.output_schema)
        data = result.get("data") or {}
        assert not data.get("ignored_arguments"), result
        job = data.get("job_id") or job
        print(f"ok {tool.name} {example.get('error', '')}".rstrip())


async def main(mode: str) -> None:
    async with asyncio.timeout(120), connect() as client:
        print(f"protocol {client.protocol_version}")
        assert client.protocol_version == "2026-07-28"
        await {"task": task, "schemas": schemas}[mode](client, f"python-{mode}-{uuid.uuid4().hex[:12]}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
