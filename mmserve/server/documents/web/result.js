// What has come back of one document, and the files that can be made of it with no server.

import { zip } from "./zip.js";

const MISSING = "is missing, since it has not been read";

export function blobOf(base64, type) {
  const text = atob(base64);
  return new Blob([new Uint8Array(text.length).map((_, position) => text.charCodeAt(position))], { type });
}

/** As the server writes it in a partial result. */
function missingPage(page) {
  const findings = [{ kind: "missing", box: null, values: {} }];
  const markdown = `<!-- mmserve: page ${page} ${MISSING} -->`;
  return { page, status: "failed", findings, problems: [MISSING], repairs: [], rotation: 0, blocks: [], markdown };
}

export class Result {
  isWhole = false;
  pages = new Map(); // by number
  figures = new Map(); // blobs, by file name
  #outputs = { markdown: "", json: "", pdf: "" };

  constructor({ source, stem, num_pages, pages }) {
    this.source = source;
    this.stem = stem;
    this.numPages = num_pages;
    this.wanted = pages;
  }

  get missing() {
    return this.wanted.filter((number) => !this.pages.has(number));
  }

  get hasPdf() {
    return this.isWhole && Boolean(this.#outputs.pdf);
  }

  addPage({ event, preview, figures, drawn, ...page }) {
    this.pages.set(page.page, page);
    for (const [name, base64] of Object.entries(figures)) this.figures.set(name, blobOf(base64, "image/png"));
  }

  addOutput({ kind, text }) {
    this.#outputs[kind] += text;
  }

  /** The server's own output, joined across pages; or, until then, the finished pages and a mark for each other one. */
  text(kind) {
    if (this.isWhole) return this.#outputs[kind];
    const pages = this.wanted.map((number) => this.pages.get(number) ?? missingPage(number));
    if (kind === "markdown") return `${pages.map((page) => page.markdown).filter(Boolean).join("\n\n")}\n`;
    return JSON.stringify({ version: 1, source: this.source, pages: pages.map(({ markdown, ...page }) => page) });
  }

  async file(kind) {
    if (kind === "pdf") return new File([blobOf(this.#outputs.pdf)], `${this.stem}.ocr.pdf`, { type: "application/pdf" });
    if (kind !== "zip") return new File([this.text(kind)], `${this.stem}.${kind === "json" ? "json" : "md"}`);
    const texts = await Promise.all([this.file("markdown"), this.file("json")]);
    const files = new Map([...texts.map((file) => [file.name, file]), ...this.figures]);
    return new File([await zip(files)], `${this.stem}.zip`);
  }
}
