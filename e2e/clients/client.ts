// Drives Toolyard through the official TypeScript SDKs. Started by run.sh; client.py takes the same steps.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { Ajv2020 } from "ajv/dist/2020.js";
import { type Connection, connectV1, connectV2, type Json } from "./connect.ts";

interface Envelope {
  ok: boolean;
  data?: Json;
  stdout?: string;
  stderr?: string;
  exitCode: number | null;
}

/** $DIR stands for a fresh folder and $JOB for the job that was started last. */
interface Example {
  tool: string;
  arguments: Json;
  /** The code that the call must fail with. Without it, the call must succeed. */
  error?: string;
  /** What it would take for the call to succeed, if the tool has no example that does. */
  needs?: string;
}

const MODULE = `def mean(values):
    return sum(values) / (len(values) + 1)
`;
const TEST = `import unittest

from stats import mean


class MeanTest(unittest.TestCase):
    def test_mean(self):
        self.assertEqual(mean([2, 4, 6]), 4)
`;
// -B: cached bytecode can hide an edit made within the same second.
const RUN_TESTS = "python3 -B -m unittest";
const COMMIT = "git -c user.name=Test -c user.email=test@example.com -c commit.gpgsign=false commit -q";

/** The structured result, which must be a success, or else a failure with the code `error`. */
function envelope(result: Json, error?: string): Envelope {
  const shown = JSON.stringify(result);
  const content = result.structuredContent as Envelope | undefined;
  assert(content, shown);
  assert((result.content as { text?: string }[])[0]?.text, shown);
  // The delegation tools give a failure as an ordinary result with "error", as agentbox does.
  assert(Boolean(result.isError || "error" in content) === Boolean(error) && content.ok === !error, shown);
  assert(!error || content.data?.code === error, shown);
  return content;
}

async function task({ client, callTool }: Connection, folder: string): Promise<void> {
  const call = async (tool: string, args: Json, error?: string) => envelope(await callTool(tool, args), error);
  const shell = (command: string, error?: string) =>
    call("devbox_exec", { command, working_dir: folder, timeout_seconds: 20 }, error);

  // As a real client does; the SDK then checks each result against its tool's schema.
  await client.listTools();
  const module = `${folder}/stats.py`;
  await call("devbox_write_file", { path: module, content: MODULE });
  await call("devbox_write_file", { path: `${folder}/test_stats.py`, content: TEST });
  await call("devbox_write_file", { path: `${folder}/.gitignore`, content: "/build\n" });
  await shell(`git init -q && git add . && ${COMMIT} -m 'Add mean'`);
  console.log(`ok created a repository in ${folder}`);

  const found = await call("devbox_search_files", { pattern: "def mean\\(", path: folder });
  assert.equal(found.stdout, `${module}:1:def mean(values):\n`);
  console.log("ok found the function");

  assert.equal((await call("devbox_read_file", { path: module })).stdout, MODULE);
  console.log("ok read it");

  const failed = await shell(RUN_TESTS, "EXIT_NONZERO");
  assert.equal(failed.exitCode, 1);
  assert.match(failed.stderr ?? "", /3\.0 != 4/);
  console.log("ok saw the test fail");

  const edits = [{ old_text: "(len(values) + 1)", new_text: "len(values)" }];
  const edited = await call("devbox_edit_file", { path: module, edits });
  const diff = "-    return sum(values) / (len(values) + 1)\n+    return sum(values) / len(values)\n";
  assert(edited.stdout?.endsWith(diff), JSON.stringify(edited));
  console.log("ok fixed the bug");

  const passed = await shell(RUN_TESTS);
  assert.equal(passed.exitCode, 0);
  assert.match(passed.stderr ?? "", /Ran 1 test/);
  console.log("ok saw the test pass");

  const build =
    "mkdir build && echo packing && sleep 2 && python3 -B -m zipfile -c build/stats.zip stats.py && echo built";
  const job = (await call("devbox_exec_start", { command: build, working_dir: folder })).data?.id;
  const status = (await call("devbox_job_status", { job_id: job, wait_seconds: 40 })).data;
  assert.deepEqual([status?.status, status?.exitCode], ["succeeded", 0]);
  assert.equal((await call("devbox_job_logs", { job_id: job })).data?.stdout, "packing\nbuilt\n");
  console.log(`ok built it as ${job}`);

  const reported: number[] = [];
  const onprogress = ({ progress }: { progress: number }) => void reported.push(progress);
  envelope(await callTool("devbox_exec", { command: "sleep 1.5" }, { onprogress }));
  assert(reported.length > 0 && reported.every((value, i) => i === 0 || value > reported[i - 1]), `[${reported}]`);
  console.log(`ok received ${reported.length} progress notifications`);

  // No timeout_seconds, so that only the cancellation can end the shell and its child in time.
  const hang = { command: "sleep 120 & echo $$ $! > build/pids; wait", working_dir: folder };
  const abort = new AbortController();
  const cancelled = assert.rejects(callTool("devbox_exec", hang, { signal: abort.signal }), /no longer wanted/);
  const pids = { path: `${folder}/build/pids`, min_bytes: 1, timeout_seconds: 20 };
  assert.equal((await call("devbox_wait_for_file", pids)).data?.conditionMet, true);
  await shell("for pid in $(cat build/pids); do kill -0 $pid || exit; done");
  abort.abort("no longer wanted");
  await cancelled;
  await shell("for pid in $(cat build/pids); do while kill -0 $pid 2>/dev/null; do sleep 0.05; done; done");
  console.log("ok cancelled a command, and its processes ended");

  await shell(`${COMMIT} -am 'Fix mean'`);
  assert.equal((await shell("git log --format=%s")).stdout, "Fix mean\nAdd mean\n");
  assert.equal((await shell("git status --porcelain")).stdout ?? "", "");
  console.log("ok committed the fix");
}

async function schemas({ client, callTool }: Connection, folder: string): Promise<void> {
  const { tools } = await client.listTools();
  const names = tools.map((tool) => tool.name).sort();
  const capabilities = envelope(await callTool("devbox_capabilities", {}));
  assert.deepEqual(names, (capabilities.data?.tools as string[]).toSorted());
  console.log(`ok listed all ${names.length} tools`);

  const examples: Example[] = JSON.parse(readFileSync(new URL("examples.json", import.meta.url), "utf8"));
  const covered = new Set(examples.filter((example) => !example.error || example.needs).map((example) => example.tool));
  assert.deepEqual([...covered].sort(), names);
  assert(examples.some((example) => example.error), "No example is an error");

  // Strict mode also refuses a schema with an unknown keyword or format.
  const ajv = new Ajv2020({ allowUnionTypes: true });
  const validate = (value: unknown, schema: object | undefined) => {
    assert(schema, "The tool has no outputSchema");
    assert(ajv.validate(schema, value), `${ajv.errorsText()} in ${JSON.stringify(value)}`);
  };

  let job = "";
  for (const example of examples) {
    const tool = tools.find(({ name }) => name === example.tool);
    assert(tool, `There is no tool ${example.tool}`);
    const args = JSON.parse(JSON.stringify(example.arguments).replaceAll("$DIR", folder).replaceAll("$JOB", job));
    validate(args, tool.inputSchema);
    const result = envelope(await callTool(tool.name, args), example.error);
    validate(result, tool.outputSchema);
    assert.equal(result.data?.ignored_arguments, undefined);
    job = (result.data?.job_id as string | undefined) ?? job;
    console.log(`ok ${tool.name} ${example.error ?? ""}`.trimEnd());
  }
}

const [sdk, mode] = process.argv.slice(2);
setTimeout(() => assert.fail("Not finished after two minutes"), 120_000).unref();
const connection = await (sdk === "typescript2" ? connectV2() : connectV1());
try {
  console.log(`protocol ${connection.version}`);
  await (mode === "task" ? task : schemas)(connection, `${sdk}-${mode}-${randomBytes(6).toString("hex")}`);
} finally {
  await connection.client.close();
}
