// The parsed pages, and the index above them.

import { byId, dotted, element } from "./dom.js";
import { moveFocus, pair } from "./highlight.js";
import { original } from "./notices.js";
import { blobOf } from "./result.js";
import { sentences, words } from "./words.js";

// The one way from a string to markup. It is given only the server's HTML, in which a document's text is escaped.
const serverHtml = window.trustedTypes?.createPolicy("blocks", { createHTML: (html) => html });

function countUnsure(blocks) {
  const holders = blocks.flatMap((block) => (block.cells?.length ? block.cells : [block]));
  return holders.reduce((sum, { unsure = [] }) => sum + unsure.length, 0);
}

function provenance(block) {
  const numUnsure = countUnsure([block]);
  return dotted(
    words.types[block.type] ?? block.type,
    words.sources[block.source ?? "model"],
    numUnsure && words.numUnsure(numUnsure),
    block.pages?.length > 1 && words.joined(block.pages),
    ...(block.corrections ?? []).map(({ was, now }) => `“${was}” → “${now}”`),
  );
}

/** Who read how much of the page. It is also the key to the marks below. */
function tally(blocks) {
  const entries = Object.entries(words.readers).map(([reader, say]) => {
    const count = blocks.filter((block) => block.reader === reader).length;
    return count && element("span", { className: `by-${reader}` }, say(count));
  });
  const numUnsure = countUnsure(blocks);
  return element("p", { className: "tally" }, ...entries, numUnsure && element("mark", {}, words.numUnsure(numUnsure)));
}

function verdict(page) {
  const badge = words.badges[page.status];
  const title = element("h3", {}, words.page(page.page), " ", badge && element("span", { className: "badge" }, badge));
  const notes = Object.entries(words.notes).flatMap(([group, label]) =>
    sentences(page, group).map(({ text, detail }) =>
      element("div", { className: `note ${group}` }, element("b", {}, label), text, detail && original(detail)),
    ),
  );
  return element("div", { className: "verdict" }, title, tally(page.blocks), ...notes);
}

/** Text from the file is a repair only where a finding of the page lies on it. */
function isMended({ source, corrections, box }, { findings }) {
  const overlaps = ([left, top, right, bottom]) => left < box[2] && box[0] < right && top < box[3] && box[1] < bottom;
  const isPutBack = box && findings.some((each) => each.kind === "taken_from_layer" && (!each.box || overlaps(each.box)));
  return Boolean(source === "reread" || corrections?.length || (source === "text_layer" && isPutBack));
}

function boxElement([left, top, right, bottom]) {
  const box = element("div", { className: "box" });
  const place = { left, top, width: right - left, height: bottom - top };
  for (const [name, share] of Object.entries(place)) box.style[name] = `${100 * share}%`;
  // A small box must stay within reach inside a large one.
  box.style.zIndex = Math.round(1000 * (1 - place.width * place.height));
  return box;
}

function blockElement(block, html, figure) {
  const shown = element("div", { className: "block", tabIndex: -1, dir: "auto" });
  shown.innerHTML = serverHtml?.createHTML(html) ?? html;
  for (const link of shown.querySelectorAll("a")) link.target = "_blank";
  for (const mark of shown.querySelectorAll("mark")) mark.title = words.unsure(mark.title.match(/\d+%/));
  shown.prepend(element("small", {}, provenance(block)), figure ?? "");
  return shown;
}

export class PageList {
  #links = new Map();
  #urls = [];

  reset(numbers) {
    for (const url of this.#urls.splice(0)) URL.revokeObjectURL(url);
    this.#links = new Map(numbers.map((number) => [number, element("a", {}, String(number))]));
    Object.assign(byId("index"), { hidden: numbers.length < 2, ariaLabel: words.pages });
    byId("index").replaceChildren(...this.#links.values());
    byId("pages").replaceChildren();
  }

  /** Pages may come in any order. `figures` maps file names to blobs. */
  add(page, figures) {
    const article = element("article", { id: `page-${page.page}` }, element("div"), this.#columns(page, figures));
    article.dataset.number = page.page;
    const later = [...byId("pages").children].find((other) => other.dataset.number > page.page);
    byId("pages").insertBefore(article, later ?? null);
    this.judge({ ...page, remarks: page.preview.remarks });
  }

  /** Shows the page's status and findings, which change if it fails as it is written. */
  judge(page) {
    const article = byId(`page-${page.page}`);
    article.className = `page is-${page.status}`;
    article.firstChild.replaceWith(verdict(page));
    const ariaLabel = article.querySelector("h3").textContent;
    Object.assign(this.#links.get(page.page), { href: `#${article.id}`, className: `is-${page.status}`, ariaLabel });
  }

  #image(blob, properties) {
    const src = URL.createObjectURL(blob);
    this.#urls.push(src);
    return element("img", { loading: "lazy", draggable: false, ...properties, src });
  }

  /** A page of a Word file, for one, has no image, and its text takes both columns. */
  #columns(page, figures) {
    const { jpeg, width, height, html, boxes } = page.preview;
    const sheet = element("div", { className: "sheet" });
    if (jpeg) sheet.append(this.#image(blobOf(jpeg, "image/jpeg"), { width, height, alt: words.page(page.page) }));
    const text = element("div", { role: "group", ariaLabel: words.blocks, onkeydown: moveFocus });
    for (const [position, block] of page.blocks.entries()) {
      const figure = figures.has(block.file) ? this.#image(figures.get(block.file), { alt: words.types.figure }) : null;
      const shown = text.appendChild(blockElement(block, html[position], figure));
      const box = boxes[position] && sheet.appendChild(boxElement(boxes[position]));
      if (box) pair(shown, box);
      for (const each of [shown, box].filter(Boolean)) {
        each.dataset.type = block.type;
        each.classList.add(`by-${block.reader}`);
        each.classList.toggle("is-mended", isMended(block, page));
      }
    }
    if (page.blocks.length) text.firstChild.tabIndex = 0;
    else text.append(element("p", { className: "empty" }, words.empty));
    if (!jpeg) return text;
    return element("div", { className: "columns" }, element("div", { className: "frame", tabIndex: -1 }, sheet), text);
  }
}
