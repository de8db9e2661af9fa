// Opens links in Chromium. Usage: links.ts CHROMIUM preview URL SCRIPT_FILE SERVER_URL
//                                  links.ts CHROMIUM own-name PREVIEW_URL DOWNLOAD_URL UPLOAD_URL

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { chromium, type Page } from "playwright-core";

async function preview(page: Page, url: string, script: string, server: string): Promise<void> {
  const connected = page.waitForEvent("console", (message) => message.text().includes("[vite] connected"));
  const socket = page.waitForEvent("websocket");
  await page.goto(url);
  await page.getByText("first").waitFor();
  await connected;
  assert.equal(new URL((await socket).url()).host, new URL(url).host);
  // Vite falls back to its own port, which a browser on another machine would not reach.
  assert.equal((await socket).isClosed(), false);
  writeFileSync(script, readFileSync(script, "utf8").replace("first", "second"));
  await page.getByText("second").waitFor();
  assert.equal(await page.evaluate(`fetch("${server}/").then(() => "read", () => "refused")`), "refused");
}

async function ownName(page: Page, previewUrl: string, downloadUrl: string, uploadUrl: string): Promise<void> {
  await page.goto(previewUrl);
  await page.getByText("null", { exact: true }).waitFor();
  for (const reach of ["document.cookie", "localStorage.length", `await fetch("/")`]) {
    assert.equal(await page.evaluate(`(async () => ${reach})().then(() => "reached", () => "refused")`), "refused", reach);
  }

  const download = page.waitForEvent("download");
  await page.goto(downloadUrl).catch(() => undefined);
  assert.equal((await download).suggestedFilename(), "index.html");

  await page.goto(uploadUrl);
  assert.equal(await page.textContent("bdi"), "<b>sent");
  await page.setInputFiles("[type=file]", { name: "any", mimeType: "text/plain", buffer: Buffer.from("from a browser") });
  await page.getByRole("button", { name: "Send" }).click();
  await page.getByText("The file is in the workspace.").waitFor();
}

const [executablePath, mode, first, second, third] = process.argv.slice(2);
const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage();
  page.setDefaultTimeout(90_000);
  await (mode === "preview" ? preview : ownName)(page, first, second, third);
} finally {
  await browser.close();
}
