// Small helpers for the document.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, and a child that is false or empty is left out. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function dotted(...parts) {
  return parts.filter(Boolean).join(" · ");
}

/** Writing the same text again would have a screen reader repeat it. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/** Acts in place of the browser. */
export function instead(target, type, action) {
  target.addEventListener(type, (event) => {
    event.preventDefault();
    action(event);
  });
}
