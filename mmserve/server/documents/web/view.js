// One run as the user sees it: its progress, its pages, and what can be copied or downloaded.

import { byId, dotted, element, setText } from "./dom.js";
import { showFailure, toast } from "./notices.js";
import { PageList } from "./pages.js";
import { Result } from "./result.js";
import { duration, words } from "./words.js";

const MAX_LISTED_RANGES = 8;

const pageList = new PageList();

/** Sorted numbers as "1-3, 7". */
function ranges(numbers) {
  const firsts = numbers.filter((number, position) => numbers[position - 1] !== number - 1);
  const lasts = numbers.filter((number, position) => numbers[position + 1] !== number + 1);
  const all = firsts.map((first, position) => (first === lasts[position] ? first : `${first}-${lasts[position]}`));
  return all.slice(0, MAX_LISTED_RANGES).join(", ") + (all.length > MAX_LISTED_RANGES ? ", …" : "");
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers keep that API from plain HTTP, which is how a machine on the local network is reached.
  const focused = document.activeElement;
  const holder = element("textarea", { value: text, readOnly: true });
  byId("toast").append(holder);
  holder.select();
  document.execCommand("copy");
  focused.focus();
}

function download(saved) {
  const href = URL.createObjectURL(saved);
  element("a", { href, download: saved.name }).click();
  URL.revokeObjectURL(href);
}

/** Making one takes the place of the last. */
export class RunView {
  isRunning = true;
  setback = null; // the failure that the run is waiting out
  #inFlight = [];
  #numAhead = 0;
  #sentAt;
  #seconds = null;

  /** `sentAt` is unknown for a run that was found again. */
  constructor(start, sentAt) {
    this.result = new Result(start);
    this.#sentAt = sentAt;
    pageList.reset(start.pages);
    setText("source", start.source);
    byId("source").title = start.source;
    document.title = `${start.source} · mmserve`;
    document.body.classList.add("has-job");
    byId("job").hidden = false;
    this.#show();
  }

  take(event) {
    const { result } = this;
    switch (event.event) {
      case "progress":
        this.#inFlight = event.pages;
        this.#numAhead = event.queue_position;
        this.setback = event.setback;
        break;
      case "page":
        result.addPage(event);
        pageList.add(event, result.figures);
        break;
      case "output":
        result.addOutput(event);
        break;
      case "done":
        for (const late of event.failed ?? []) pageList.judge(Object.assign(result.pages.get(late.page), late));
        if (event.pdf_error) showFailure({ reason: "pdf_failed", message: event.pdf_error }, result.source);
        result.isWhole = true;
        this.#seconds = this.#sentAt && Math.ceil((performance.now() - this.#sentAt) / 1000);
    }
    this.#show();
  }

  setRunning(isRunning) {
    // A button that is hidden while it has the focus would send the keyboard back to the top.
    if (!isRunning && document.activeElement === byId("cancel")) byId("source").focus();
    this.isRunning = isRunning;
    this.take({ event: "progress", pages: [] });
  }

  /** Takes the `data-` attributes of the button. */
  async export({ copy: copied, download: downloaded }) {
    const { missing } = this.result;
    const warning = missing.length ? words.marked(ranges(missing), missing.length) : "";
    if (copied) await copy(this.result.text(copied));
    if (downloaded) download(await this.result.file(downloaded));
    if (copied || downloaded) toast(dotted(copied && words.copied, warning));
  }

  #ending() {
    const { isWhole, missing } = this.result;
    if (this.isRunning) return this.#numAhead && words.queued(this.#numAhead);
    if (isWhole) return this.#seconds && duration(this.#seconds);
    return dotted(words.stopped, missing.length && words.missing(ranges(missing), missing.length));
  }

  #show() {
    const { pages, wanted, numPages } = this.result;
    const counts = Object.entries(words.counts).map(([status, say]) => {
      const count = [...pages.values()].filter((page) => page.status === status).length;
      return count && say(count);
    });
    const choice = wanted.length < numPages && words.choice(ranges(wanted), numPages);
    setText("status", dotted(words.count(pages.size, wanted.length), choice, ...counts, this.#ending()));
    Object.assign(byId("progress"), { max: wanted.length, value: pages.size, hidden: !this.isRunning });
    byId("cancel").hidden = !this.isRunning;
    byId("remove").hidden = this.isRunning;
    byId("exports").hidden = !pages.size;
    byId("download-pdf").hidden = !this.result.hasPdf;
    const items = this.#inFlight
      .filter(({ page }) => !pages.has(page))
      .map(({ page, stage, tokens }) => {
        const isWaiting = this.#numAhead && stage === "encoding";
        const doing = isWaiting ? words.waiting : (words.stages[stage] ?? stage);
        return element("li", {}, dotted(words.page(page), doing, tokens && words.tokens(tokens)));
      });
    byId("in-flight").replaceChildren(...items);
  }
}
