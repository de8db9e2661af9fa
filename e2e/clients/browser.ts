// Clicks through a sign-in in Chromium. Usage: browser.ts CHROMIUM URL PERSON CLIENT_NAME [SCREENSHOT]

import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [executablePath, url, person, clientName, screenshot] = process.argv.slice(2);
const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: 760, height: 720 } });
  await page.goto(url);
  await page.fill("[name=login]", person);
  await page.getByRole("button", { name: "Sign in" }).click();

  assert.equal(await page.textContent("#client"), clientName);
  assert.equal(await page.locator("#client *, script, img").count(), 0, "the client's name became markup");
  assert.match((await page.textContent("#destination")) ?? "", /^127\.0\.0\.1, a program on this computer/);
  assert.equal(await page.evaluate("getComputedStyle(document.forms[0]).display"), "flex", "the style was blocked");
  if (screenshot) await page.screenshot({ path: screenshot });
  await page.getByRole("button", { name: "Allow" }).click();
  await page.getByText("Signed in; close this page.").waitFor();
} finally {
  await browser.close();
}
