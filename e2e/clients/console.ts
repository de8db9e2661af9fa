// Uses the console in Chromium. Usage: console.ts CHROMIUM BASE WHO day AGENTS_TOKEN
//                                      console.ts CHROMIUM BASE WHO visit STEP...
//                                      console.ts CHROMIUM BASE WHO forged OTHER_SITE
// A step is NAME|PLACE|TEXT: go to PLACE, a path or a selector to click, and find TEXT. HOSTILE in it is that text as shown.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { call, Console, HOSTILE, SHOWN, until, withBrowser } from "./console-browser.ts";

async function day(console: Console, token: string): Promise<void> {
  const { page, base } = console;
  const agent = async (tool: string, args: object) => assert.match(await (await call(base, token, tool, args)).text(), /"ok":true/);
  const after = (file: string) => `for i in $(seq 2400); do [ -e ${file} ] && break; sleep 0.05; done`;
  const command = `echo first; ${after("go")}; echo 'second ${HOSTILE}'; echo warned >&2; ${after("never")}`;
  await agent("devbox_exec_start", { command });

  // By keyboard alone: past the sections, to the job.
  await console.open("/jobs");
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  for (let presses = 0; !(await page.evaluate("document.activeElement.matches('td a')")); presses++) {
    assert.ok(presses < 4, "the job cannot be reached by keyboard");
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press("Enter");
  await page.locator("#status").getByText("running").waitFor();
  await page.locator("#stdout").getByText("first").waitFor();
  await page.evaluate("window.wasNotReloaded = true");
  await agent("devbox_write_file", { path: "go", content: "" });
  await page.locator("#stderr").getByText("warned").waitFor();
  await page.locator("#stdout").getByText("second").waitFor();
  assert.equal(await console.text("#stdout"), `first\nsecond ${SHOWN}\n`);
  assert.equal(await page.evaluate("window.wasNotReloaded"), true);
  await console.shows(SHOWN, "#command");
  await console.inspect("job-running");

  await page.getByRole("button", { name: "Cancel job" }).click({ noWaitAfter: true });
  await page.locator("#status").getByText("cancelled").waitFor();
  await page.waitForLoadState();
  assert.equal(await console.text("#stdout"), `first\nsecond ${SHOWN}\n`);

  await console.open("/tokens");
  await page.getByLabel("What it is for").fill("<i>nightly");
  await page.getByLabel("Run commands and change files").uncheck();
  await console.follow("button[value=make]");
  await console.inspect("token-made");
  const made = await console.text("#token pre");
  await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await page.locator("#token button").click();
  await page.getByText("Copied").waitFor();
  assert.equal(await page.evaluate("navigator.clipboard.readText()"), made);
  assert.equal((await call(base, made, "devbox_job_list", {})).status, 200);
  assert.match(await (await call(base, made, "devbox_exec", { command: "true" })).text(), /SCOPE_REQUIRED/);
  await console.open("/tokens");
  assert.ok(!(await page.content()).includes(made));
  await console.inspect("tokens-member");
  await console.follow("tr:has-text('<i>nightly') button");
  assert.doesNotMatch(await console.text(), /nightly/);
  // Another gateway hears of it a moment later.
  await until("the token to be refused", async () => (await call(base, made, "devbox_job_list", {})).status === 401);

  // The page has its own gateway's entries at once, and another's a moment later.
  await until("both gateways' audit entries", async () => {
    await console.open("/audit");
    const text = await console.text();
    return text.includes("token revoke") && text.includes("devbox_exec_start");
  });
  await page.getByLabel("Tool").fill("devbox_exec_start");
  await console.follow(".filters button");
  assert.equal(await page.locator("tbody tr").count(), 1);
  await page.locator("summary").click();
  await console.shows("<img src=x onerror=alert(1)>", "td pre");
  await console.inspect("audit-found");
  await console.follow("details a");
  await console.shows("cancelled", "#status");

  await console.follow("text=Sign out");
  await page.goto(`${base}/console/jobs`);
  await console.shows("Sign in to the console");
}

async function visit(console: Console, steps: string[]): Promise<void> {
  for (const [name, place, text] of steps.map((step) => step.split("|"))) {
    await (place.startsWith("/") ? console.open(place) : console.follow(place));
    await console.shows(text.replace("HOSTILE", SHOWN));
    await console.inspect(name);
  }
}

/** Another port of the same host is the same site, so the browser sends the session's cookie with its form. */
async function forged(console: Console, otherSite: string): Promise<void> {
  const { page, base } = console;
  const key = await page.inputValue("[name=form_key]");
  const form = `<form method=post action=${base}/console/sign-out><button name=form_key value=${key}>Go</button></form>`;
  const site = createServer((_, response) => response.setHeader("content-type", "text/html").end(form));
  await once(site.listen(Number(new URL(otherSite).port), "127.0.0.1").unref(), "listening");
  await page.goto(otherSite);
  const answer = page.waitForResponse(`${base}/console/sign-out`);
  await page.click("button");
  assert.equal((await answer).status(), 403);
  assert.ok(await (await answer).request().headerValue("cookie"), "the form would have failed anyway");
  await page.waitForURL(`${base}/console/sign-out`);
  await console.open("/jobs");
  await console.shows("Jobs", "h1");
}

const [executablePath, base, who, scenario, ...rest] = process.argv.slice(2);
await withBrowser(executablePath, async (browser) => {
  const console = await Console.signIn(browser, base, who);
  await { day: () => day(console, rest[0]), visit: () => visit(console, rest), forged: () => forged(console, rest[0]) }[scenario]!();
});
