// Lights a block together with its box. The keyboard leads from a key's press until the pointer really moves.

const ARROW_STEPS = { ArrowDown: 1, ArrowUp: -1 };

const partners = new WeakMap(); // a block's box, and a box's block
let lit = [];
let keyboardLeads = false;
let pointerPlace = "";

/** Scrolls the image's frame alone: moving the window would take the text from under the pointer. */
function reveal(box) {
  const frame = box.closest(".frame");
  if (!frame) return;
  const isInView = box.offsetTop >= frame.scrollTop && box.offsetTop + box.offsetHeight <= frame.scrollTop + frame.clientHeight;
  if (!isInView) frame.scrollTop = box.offsetTop - Math.max(frame.clientHeight - box.offsetHeight, 0) / 2;
}

/** Where `target` is in no block or box, the focused block is lit. */
function light(target) {
  const own = target?.closest(".block, .box");
  const chosen = own ?? document.activeElement.closest(".block");
  if (lit[0] === chosen) return;
  for (const each of lit) each.classList.remove("is-lit");
  lit = [chosen, partners.get(chosen)].filter(Boolean);
  for (const each of lit) each.classList.add("is-lit");
  if (own?.matches(".block") && lit[1]) reveal(lit[1]);
}

export function pair(block, box) {
  partners.set(block, box).set(box, block);
  box.addEventListener("click", () => block.focus());
}

/** A page's blocks are one stop for Tab, and the arrows move between them. */
export function moveFocus(event) {
  const step = ARROW_STEPS[event.key];
  const blocks = [...event.currentTarget.children];
  const next = step && blocks[blocks.indexOf(event.target.closest(".block")) + step];
  if (!next) return;
  event.preventDefault();
  next.focus();
}

document.addEventListener("keydown", () => (keyboardLeads = true));
document.addEventListener("focusin", ({ target }) => light(target));
document.addEventListener("focusout", () => light(null));
// A page that scrolls under a resting pointer gets both of these, with the pointer's place unchanged.
for (const type of ["pointerover", "pointermove"]) {
  document.addEventListener(type, ({ target, screenX, screenY }) => {
    const place = `${Math.round(screenX)} ${Math.round(screenY)}`;
    keyboardLeads &&= place === pointerPlace;
    pointerPlace = place;
    if (!keyboardLeads) light(target);
  });
}
