// The ways in which a user hands over a file.

import { Failure } from "./api.js";
import { byId, instead } from "./dom.js";
import { showFailure, toast } from "./notices.js";
import { words } from "./words.js";

/** A browser refuses to send a file that has changed since it was chosen, but reports that as a lost connection. */
export async function checkReadable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch (error) {
    throw new Failure({ reason: error.name === "NotFoundError" ? "file_gone" : "file_changed" });
  }
}

export function openChooser() {
  byId("file").click();
}

export function onFile(choose) {
  function takeFirst({ files, items = [] }) {
    if (!files.length) return;
    const entry = [...items].find((item) => item.kind === "file")?.webkitGetAsEntry();
    if (entry?.isDirectory) return showFailure(new Failure({ reason: "folder" }), entry.name);
    if (files.length > 1) toast(words.firstOnly);
    choose(files[0]);
  }

  instead(byId("choose"), "click", openChooser);
  instead(byId("file"), "change", ({ target }) => {
    takeFirst(target);
    target.value = ""; // or choosing the same file again would do nothing
  });
  instead(document, "dragover", () => document.body.classList.add("is-dragging"));
  instead(document, "dragleave", () => document.body.classList.remove("is-dragging"));
  instead(document, "drop", ({ dataTransfer }) => {
    document.body.classList.remove("is-dragging");
    takeFirst(dataTransfer);
  });
  document.addEventListener("paste", ({ target, clipboardData }) => {
    // Office programs copy a picture of the text along with it.
    const isForField = target instanceof HTMLInputElement && clipboardData.types.includes("text/plain");
    if (!isForField) takeFirst(clipboardData);
  });
}
