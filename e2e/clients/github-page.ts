// Links a GitHub account in Chromium, through the GitHub App. Usage: github-page.ts CHROMIUM URL PERSON [SCREENSHOT]

import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [executablePath, url, person, screenshot] = process.argv.slice(2);
const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.test"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: 760, height: 620 }, ignoreHTTPSErrors: true });
  await page.goto(url);
  await page.fill("[name=login]", person);
  await page.getByRole("button", { name: "Sign in" }).click();
  assert.equal(await page.textContent("#person"), `${person}@example.com`);
  if (screenshot) await page.screenshot({ path: screenshot });
  await page.getByRole("button", { name: /Continue with/ }).click();
  assert.match((await page.textContent("#account")) ?? "", /^octocat on git\./);
} finally {
  await browser.close();
}
