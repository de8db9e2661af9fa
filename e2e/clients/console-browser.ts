// What the console's browser tests share.

import assert from "node:assert/strict";
import { chromium, type Browser, type Page } from "playwright-core";

/** Would run a script, restyle the page or reverse its text, if it were not kept as text. */
export const HOSTILE = "<img src=x onerror=alert(1)></pre></bdi><i>&amp;\u001b[31m\u202e";
/** The same, as a page must show it. */
export const SHOWN = "<img src=x onerror=alert(1)></pre></bdi><i>&amp;\\u{1b}[31m\\u{202e}";

/** Asks again and again for 30 s. What `holds` throws fails the test at once. */
export async function until(what: string, holds: () => Promise<boolean>): Promise<void> {
  for (const began = Date.now(); !(await holds()); ) {
    assert.ok(Date.now() - began < 30_000, `gave up waiting for ${what}`);
  }
}

export class Console {
  readonly page: Page;
  readonly base: string;
  private readonly faults: string[] = [];

  private constructor(page: Page, base: string) {
    this.page = page;
    this.base = base;
  }

  /** `who` is a name at the provider, or a token. */
  static async signIn(browser: Browser, base: string, who: string, path = ""): Promise<Console> {
    const page = await browser.newPage({ viewport: { width: 1280, height: 760 } });
    page.setDefaultTimeout(90_000);
    const console = new Console(page, base);
    page.on("dialog", (dialog) => {
      if (dialog.type() !== "confirm") console.faults.push(`a dialog: ${dialog.message()}`);
      void dialog.accept();
    });
    page.on("pageerror", (error) => console.faults.push(error.message));
    page.on("console", (message) => /Content.Security.Policy/i.test(message.text()) && console.faults.push(message.text()));
    await page.goto(`${base}/console${path}`);
    if (await page.locator("#token").count()) {
      await page.keyboard.insertText(who);
      await page.keyboard.press("Enter");
    } else {
      await console.press("Sign in");
      await page.fill("[name=login]", who);
      await console.press("Sign in");
    }
    await page.locator("aside #person").waitFor();
    page.on("request", (request) => request.url().startsWith(base) || console.faults.push(`a request to ${request.url()}`));
    return console;
  }

  async open(path: string): Promise<void> {
    const response = await this.page.goto(`${this.base}/console${path}`);
    assert.equal(response?.status(), 200, `${path}: ${await this.text()}`);
  }

  async press(name: string): Promise<void> {
    await this.page.getByRole("button", { name, exact: true }).click();
  }

  /** Clicks, and waits for the page that it leads to. */
  async follow(selector: string): Promise<void> {
    await Promise.all([this.page.waitForEvent("load"), this.page.locator(selector).first().click()]);
  }

  async text(selector = "main"): Promise<string> {
    return (await this.page.textContent(selector)) ?? "";
  }

  async shows(part: string, selector = "main"): Promise<void> {
    const text = await this.text(selector);
    assert.ok(text.includes(part), `${JSON.stringify(part)} is not in ${this.page.url()}: ${text}`);
  }

  /** Checks what holds of every page, wide and on a phone. TOOLYARD_E2E_SCREENSHOTS is a folder for its pictures. */
  async inspect(name: string): Promise<void> {
    const { page } = this;
    assert.equal(await page.locator("img, i, main script").count(), 0, `text became markup in ${name}`);
    assert.doesNotMatch(await this.text("body"), /[\u001b\u202e]/, name);
    const unlabelled = "[...document.querySelectorAll('input:not([type=hidden]), select')].filter((it) => !it.labels.length).length";
    assert.equal(await page.evaluate(unlabelled), 0, `a field of ${name} has no label`);
    const grounds = new Set<unknown>();
    for (const [width, colorScheme] of [[390, "dark"], [1280, "light"]] as const) {
      await page.setViewportSize({ width, height: 760 });
      await page.emulateMedia({ colorScheme });
      const folder = process.env.TOOLYARD_E2E_SCREENSHOTS;
      if (folder) await page.screenshot({ path: `${folder}/${name}-${width}.png`, fullPage: true });
      assert.equal(await page.evaluate("document.documentElement.scrollWidth"), width, `${name} is too wide`);
      grounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"));
    }
    assert.equal(grounds.size, 2, `${name} looks the same in the dark`);
    assert.deepEqual(this.faults, [], name);
  }
}

export async function withBrowser(executablePath: string, work: (browser: Browser) => Promise<void>): Promise<void> {
  const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  const browser = await chromium.launch({ executablePath, args });
  try {
    await work(browser);
  } finally {
    await browser.close();
  }
}

/** Calls a tool as an agent would, and returns the response. */
export function call(base: string, token: string, name: string, args: object): Promise<Response> {
  return fetch(`${base}/mcp`, {
    method: "POST",
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json", accept: "application/json, text/event-stream" },
    body: JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/call", params: { name, arguments: args } }),
  });
}
